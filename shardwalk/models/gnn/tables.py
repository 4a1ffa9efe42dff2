"""The names of a gradient model's tables, which infer reads without torch."""

EMBEDDING = "embedding"
BEST = "best"
