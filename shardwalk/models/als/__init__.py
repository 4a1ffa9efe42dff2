"""Alternating least squares for implicit feedback."""
