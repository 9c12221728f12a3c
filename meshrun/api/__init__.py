"""The way in from Python, for notebooks: `meshrun.load` and `meshrun.train`."""

from meshrun.api.model import Model, load
from meshrun.api.training import TrainResult, train
from meshrun.inference.results import Candidate, Generation, Ranked
from meshrun.telemetry.events import Event

__all__ = ["Candidate", "Event", "Generation", "Model", "Ranked", "TrainResult", "load", "train"]
