"""Runs a drafter on the device, right after each step."""
