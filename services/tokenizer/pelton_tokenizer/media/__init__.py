"""Images: from the files that callers send to placeholder tokens and pixels."""
