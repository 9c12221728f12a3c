"""`meshrun plan`: what a training command would need, without running it."""
