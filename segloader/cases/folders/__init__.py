"""Folders in place of lists."""
