"""The wire protocol between a client and `owl serve`."""
