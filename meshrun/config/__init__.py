"""Gin files and flags, turned into settings that know where they came from."""
