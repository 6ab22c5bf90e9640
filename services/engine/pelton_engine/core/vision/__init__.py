"""Images in prompts, and the stage that encodes them before the decoder needs them."""
