"""What the native ranking models share: the graph as a matrix, validation and the trainer."""
