"""The ways in which applications and other agents talk to a team: conversations, OpenAI's API, and MCP."""
