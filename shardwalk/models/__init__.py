"""The models, and the interface that the training loop expects from each."""
