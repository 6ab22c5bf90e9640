"""The OpenAI-compatible HTTP adapter."""
