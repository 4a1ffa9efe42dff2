"""Checks a config, its data and its cluster without training."""
