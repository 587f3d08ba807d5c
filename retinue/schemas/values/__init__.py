"""Data on its way between steps: JSON values, images, documents and users' instances."""
