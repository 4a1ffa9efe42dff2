"""Reads and writes what users keep: checkpoints and embeddings."""
