"""Proves from an executed step that the mesh's devices did the work."""
