"""Vocabularies, users' files and training batches."""
