"""Pure functions of log-weights. Nothing here knows of models or text."""
