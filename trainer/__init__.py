"""The worker: trains a model on leased work, and turns checkpoints into embeddings."""
