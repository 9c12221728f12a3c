"""Lowers Mesh-TF graphs to StableHLO and exports them as portable programs."""
