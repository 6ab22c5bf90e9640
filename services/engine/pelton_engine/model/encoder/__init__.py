"""The bidirectional encoder, for vision towers and for models such as BERT."""
