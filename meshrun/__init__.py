"""A gin-configured, device-agnostic runner for T5 on Mesh TensorFlow."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"
__all__ = ["Candidate", "Event", "Generation", "Model", "Ranked", "TrainResult", "load", "train"]

if TYPE_CHECKING:
    from meshrun.api import Candidate, Event, Generation, Model, Ranked, TrainResult, load, train
    from meshrun.mtf_model import MtfModel as MtfModel
else:

    def __getattr__(name: str) -> Any:
        """Imports a name on first use: the command needs none, and MtfModel imports TensorFlow."""
        if name in __all__:
            return getattr(importlib.import_module("meshrun.api"), name)
        if name == "MtfModel":
            return importlib.import_module("meshrun.mtf_model").MtfModel
        raise AttributeError(f"module 'meshrun' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__, "MtfModel"]
