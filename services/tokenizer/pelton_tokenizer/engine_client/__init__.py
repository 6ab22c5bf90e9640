"""The connection to the engine, and resuming requests when it is lost."""
