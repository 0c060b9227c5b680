"""The target distribution, and what can be done with it without training."""
