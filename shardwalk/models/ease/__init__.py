"""EASE, an item-to-item model, distilled into vectors."""
