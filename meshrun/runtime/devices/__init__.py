"""Finds the accelerators and starts jax on them."""
