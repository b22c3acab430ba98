"""One module for each page, with its views in `VIEWS`."""
