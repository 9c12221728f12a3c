"""The processes of a run on several hosts: who they are, and how they exchange values."""
