"""Speculative decoding: where drafts come from, and how many a step checks."""
