"""A tool call to the payments in it. No I/O."""
