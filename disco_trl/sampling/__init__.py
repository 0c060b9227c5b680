"""Samples of the target itself."""
