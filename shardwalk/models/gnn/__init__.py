"""The models that torch's autograd trains: the graph neural networks, and any with features.

`spec.py` declares them, `trainer.py` shows one training step, and `inference.py` exports them.
"""
