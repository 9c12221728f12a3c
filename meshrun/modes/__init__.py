"""What a run does: one module for each mode."""
