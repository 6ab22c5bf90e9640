"""The engine service: token IDs in, token IDs out."""
