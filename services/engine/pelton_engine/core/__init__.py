"""Requests, pages and scheduling, on the standard library alone."""
