"""A loaded scout, in Python and over MCP and HTTP."""
