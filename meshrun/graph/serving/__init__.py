"""Exports a model as a TensorFlow SavedModel."""
