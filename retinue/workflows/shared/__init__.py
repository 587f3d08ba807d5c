"""The workflows that run beside tasks: team coordination, the bus, commits to memory, and notices."""
