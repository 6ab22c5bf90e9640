"""Reads a checkpoint's JSON files."""
