"""Faster forms of Mesh-TF's arithmetic, each checked against the original form."""
