"""Structured output: token masks from llguidance, in a process of their own."""
