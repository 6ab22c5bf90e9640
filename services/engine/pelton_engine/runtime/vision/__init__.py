"""The device's side of images: their features, and their rows in a step."""
