"""The device's side of the cache groups."""
