"""The graph neural networks that turn a node's neighbourhood into its vector."""
