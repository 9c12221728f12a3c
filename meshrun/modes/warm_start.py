"""Where a new run's variables come from: `init_checkpoint`, its filters, and a teacher."""

import re
import types
from collections.abc import Collection

from meshrun import compat, console
from meshrun.checkpoints import locate
from meshrun.checkpoints.bundle import STEP
from meshrun.checkpoints.restore import Sources
from meshrun.compat import tf, tf1
from meshrun.errors import UsageError, blame_input
from meshrun.modes.session import Session
from meshrun.program.model import Model

FILTER = "tpu_estimator_model_fn.init_variable_filter"
MISMATCH_FIX = f"Use the model's own gin file, or leave these out with {FILTER}."


def initial_sources(session: Session, model: Model, variables: Collection[str]) -> Sources:
    sources = Sources()
    weights = session.initial_weights
    with tf.Graph().as_default(), blame_input("Cannot work out which variables to load"):
        # Mesh-TF's loading code finds the variables' names in this collection.
        for name in [*variables, STEP]:
            stand_in = types.SimpleNamespace(name=f"{name}:0", op=types.SimpleNamespace(name=name))
            tf1.add_to_collection(tf1.GraphKeys.GLOBAL_VARIABLES, stand_in)
        with compat.recorded_checkpoint_loads() as loads:
            getattr(model.build(), "initialize", lambda: None)()
        for path, targets in loads:
            names = {getattr(v, "name", v).removesuffix(":0"): k for k, v in targets.items()}
            sources.take(locate.open_weights(path), names)
        if weights:
            selected = _selected(session, [*variables, STEP])
            if not selected.keys() - {STEP}:
                raise UsageError(
                    f"The filters leave no weight to load from {weights.name}. Loosen them."
                )
            sources.take(weights, selected)
    return sources


def warn_of_unused(session: Session, sources: Sources) -> None:
    """A checkpoint with more layers than the model would otherwise load without a word."""
    weights = session.initial_weights
    if weights and (unused := sources.unused(weights)):
        console.notice(
            f"{len(unused)} weights of {weights.name} are not loaded: {console.listed(unused, 3)}."
        )


def _selected(session: Session, variables: Collection[str]) -> dict[str, str]:
    """The stored name of each variable that the filters let through."""
    config = session.config
    pattern = config.pattern(FILTER) or ""
    should_load = config.function("should_load_variable.filter_fn") or (lambda _: True)
    stored_name = config.function("init_checkpoint_variable_mapping.mapping_fn") or str
    names = {name: stored_name(name) for name in variables if should_load(name)}
    return {name: stored for name, stored in names.items() if re.search(pattern, stored)}
