"""Builds and stores a shard of the graph, and serves walks and neighbours from it."""
