"""Standard workloads, and clients that time them on any OpenAI-compatible server."""
