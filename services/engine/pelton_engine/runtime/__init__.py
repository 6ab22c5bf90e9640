"""Runs step plans on a device."""
