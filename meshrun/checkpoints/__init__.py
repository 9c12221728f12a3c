"""The model directory: its checkpoints, records and locks."""
