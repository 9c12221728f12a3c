"""Proves meshrun on one GPU, part by part, into one file of results. See docs/verification.md.

The command, its runner and the Transformers part import nothing of meshrun's or jax's at load
time, since they also run where only PyTorch is installed, or before the carried packages are.
"""
