"""Mesh-TF graphs, lowered to StableHLO and compiled for a mesh."""
