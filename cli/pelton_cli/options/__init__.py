"""The command line and its variables."""
