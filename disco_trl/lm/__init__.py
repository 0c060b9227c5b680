"""Causal and encoder-decoder language models: prompts to ids, exact sampling and log-probabilities."""
