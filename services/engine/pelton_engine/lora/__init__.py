"""LoRA adapters: reading them, and keeping them on the device."""
