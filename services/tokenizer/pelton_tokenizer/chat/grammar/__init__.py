"""Writes the Lark grammar that holds a reply. The engine compiles it."""
