"""The two checkpoint formats: TensorFlow bundles and Orbax."""
