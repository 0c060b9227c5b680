"""The training step and its parts. Start at `step.py`. Nothing here knows of `Trainer`."""
