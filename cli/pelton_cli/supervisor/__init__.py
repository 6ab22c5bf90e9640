"""Runs a server's processes, and restarts them."""
