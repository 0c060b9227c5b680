"""Feedback around the update. Each controller has settings, its own state, `update` and `reset`, and knows no other."""
