"""Records what a run does: its placement, metrics and progress."""
