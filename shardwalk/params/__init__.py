"""Holds the embedding tables and their optimiser, and serves their rows."""
