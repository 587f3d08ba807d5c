"""Where tools come from: the `@tool` decorator, MCP servers and memory."""
