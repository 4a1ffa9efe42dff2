"""Reads files and tables as batches of edges."""
