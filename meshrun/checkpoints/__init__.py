"""The model directory: its checkpoints, records and locks."""

from meshrun.checkpoints.adapters import Adapted
from meshrun.checkpoints.directory import OPERATIVE_CONFIG, ModelDirectory
from meshrun.checkpoints.weights import STEP, Weights
