"""The models. Each is a folder with a `spec.py`, and one line in `registry.py`.

`spec.py` says what a model declares, `base.py` what its trainer does, and `work.py` what the
training loop hands to that trainer.
"""
