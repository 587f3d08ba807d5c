"""Reads the text of PDF, Word and HTML files. The libraries for that are in the extra `documents`."""
