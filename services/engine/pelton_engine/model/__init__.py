"""A checkpoint's configuration, its weights and the decoder."""
