"""Changes to what is served: weights, adapters and pauses."""
