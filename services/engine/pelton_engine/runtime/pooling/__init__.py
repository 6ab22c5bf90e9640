"""Runners for models that embed or rerank."""
