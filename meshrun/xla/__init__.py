"""Portable programs on real devices. Only jax's public interface is used, so a newer jax works."""
