"""Reads calls as models write them. Whatever is in doubt raises ValueError, and stays text."""
