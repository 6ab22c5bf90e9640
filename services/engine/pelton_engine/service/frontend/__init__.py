"""The gRPC process: it checks requests and streams outputs, and imports no torch."""
