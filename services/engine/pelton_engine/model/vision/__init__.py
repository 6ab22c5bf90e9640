"""Vision towers: steps before and after the shared encoder."""
