"""Tools from servers of the Model Context Protocol. Only `connection` and `session` need the package `mcp`."""
