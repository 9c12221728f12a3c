"""Weights on disk: TensorFlow bundles, model directories and Hugging Face folders."""
