"""Evidence: placement, metrics and progress."""
