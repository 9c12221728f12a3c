"""The table of objectives."""

from meshrun.data.objectives.language_model import LANGUAGE_MODEL
from meshrun.data.objectives.objective import Objective
from meshrun.data.objectives.prefix_lm import PREFIX_LM
from meshrun.data.objectives.span_corruption import SPAN_CORRUPTION
from meshrun.data.objectives.ul2 import UL2
from meshrun.errors import UsageError
from meshrun.settings import Settings

PAIRS = Objective("pairs")
OBJECTIVES = [
    PAIRS,
    SPAN_CORRUPTION,
    PREFIX_LM,
    UL2,
    LANGUAGE_MODEL,
]


def names() -> list[str]:
    return [objective.name for objective in OBJECTIVES]


def named(name: str) -> Objective:
    if name not in names():
        raise UsageError(f"objective must be one of {', '.join(names())}, not {name!r}.")
    return OBJECTIVES[names().index(name)]


def chosen(settings: Settings, model_type: object = None) -> Objective:
    """Returns the objective that the settings name, or else the usual one for the model."""
    usual = LANGUAGE_MODEL if model_type == "lm" else PAIRS
    return named(settings.run.objective or usual.name)
