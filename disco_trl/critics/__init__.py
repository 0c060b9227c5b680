"""Models of what a prefix is worth under the target. They need a target and samples, but no trainer.

`base.py` has the interface. Nothing outside this folder knows how a critic makes its predictions.
"""
