"""The HTTP API and the pages, over the same client as the command line."""
