"""Scores embeddings on held-out data, beside baselines that need no training."""
