"""The Python client of a pelton server."""
