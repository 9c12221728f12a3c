"""Weights on disk: model directories, bundles, Orbax checkpoints and Hugging Face folders."""
