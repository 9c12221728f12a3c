"""Devices, and the programs that are compiled for them."""
