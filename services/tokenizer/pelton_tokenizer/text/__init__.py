"""Text to token IDs and back: vocabulary, chat template, stop strings and tool calls."""
