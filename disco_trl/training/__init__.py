"""Tune a policy toward a target."""
