"""Turns leases into a model's work, and checkpoints into vectors."""
