"""The agent step: its loop of model calls and tool calls, and the checks and reviews of its answer."""
