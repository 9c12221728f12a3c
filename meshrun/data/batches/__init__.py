"""Turns tokenized examples into packed, shuffled, resumable batches."""
