"""The gRPC and HTTP adapters over the pipeline."""
