"""The graphs of a training step: gradients, the rate and the update."""
