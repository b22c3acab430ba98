"""The MCP server and proxy."""
