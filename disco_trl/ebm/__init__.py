"""The target: what was declared, its fit, and the drawing that the fit needs."""
