"""Writes results to files, without harming any."""
