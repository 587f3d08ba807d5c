"""Arranges data for the templates, and reads the forms that they show."""
