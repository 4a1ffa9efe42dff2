"""Node embeddings from edge files, on CPUs."""
