"""LightGCN in a few full-batch steps, started from ALS."""
