"""What a model computes, where its weights come from, and the decoder that runs it."""
