"""Reads seqio tasks and the user's data set functions."""
