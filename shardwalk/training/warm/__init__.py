"""Starting a job from an earlier one's vectors."""
