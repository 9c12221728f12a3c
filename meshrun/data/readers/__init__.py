"""Reads the user's files as examples."""

from meshrun.data.readers.read_options import SAVED_WITH_MODEL, SIDES, ReadOptions
