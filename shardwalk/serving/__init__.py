"""Answers queries from an embeddings folder alone."""
