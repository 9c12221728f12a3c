"""Training objectives: what a model learns from a file."""
