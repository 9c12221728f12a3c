"""Reads the user's files as examples."""
