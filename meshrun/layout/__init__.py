"""Mesh, batch, microbatch and precision choices. Pure: no TensorFlow, no jax."""
