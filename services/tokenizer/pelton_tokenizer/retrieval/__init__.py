"""Embeddings and reranking: their inputs, and their calls of the engine."""
