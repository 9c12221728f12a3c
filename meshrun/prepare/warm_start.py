"""Where a new run's variables come from: `init_checkpoint`, its filters, and a teacher."""

import contextlib
import re
import types
from collections.abc import Collection, Iterator

from meshrun.checkpoints import STEP, Weights, selection
from meshrun.errors import UsageError, blame_input
from meshrun.graph.model import Model
from meshrun.io import storage
from meshrun.job.spec import Load
from meshrun.libraries import compat
from meshrun.models import locate
from meshrun.prepare import shallow_decoder
from meshrun.prepare.configure import Config
from meshrun.training.train_run import INIT_FILTER


def initial_weights(config: Config) -> Weights | None:
    name = config.values.init_checkpoint
    if config.request.pretrained or not name:
        return config.pretrained
    if not (config.request.needs_weights or storage.is_local(name)):
        return None
    try:
        return locate.open_weights(selection.last_checkpoint(name), with_weights=False)
    except UsageError:
        if config.request.needs_weights:
            raise
        return None


def keeps_optimizer_state(config: Config) -> bool:
    """Whether slots are loaded too, as `run.init_checkpoint` does in the original."""
    return config.settings.run.keep_optimizer_state or not config.request.pretrained


@contextlib.contextmanager
def as_if_in_a_graph(variables: Collection[str]) -> Iterator[None]:
    """Puts the variables' names where Mesh-TF's loading code looks for them."""
    with compat.tf.Graph().as_default(), blame_input("Cannot work out which variables to load"):
        for name in [*variables, STEP]:
            stand_in = types.SimpleNamespace(name=f"{name}:0", op=types.SimpleNamespace(name=name))
            compat.tf1.add_to_collection(compat.tf1.GraphKeys.GLOBAL_VARIABLES, stand_in)
        yield


def teacher_loads(model: Model) -> tuple[Load, ...]:
    """Returns what the model's own `initialize` loads."""
    with compat.recorded_checkpoint_loads() as loads:
        getattr(model.build(), "initialize", lambda: None)()
    return tuple(
        Load(path, {getattr(v, "name", v).removesuffix(":0"): k for k, v in targets.items()})
        for path, targets in loads
    )


def warm_start(config: Config, weights: Weights, variables: Collection[str]) -> tuple[Load, int]:
    """Returns the variables that the filters let through, and the step that the run starts at."""
    values = config.values
    pattern = values.pattern(INIT_FILTER) or ""
    should_load = values.function("should_load_variable.filter_fn") or (lambda _: True)
    stored_name = values.function("init_checkpoint_variable_mapping.mapping_fn") or str
    names = {name: stored_name(name) for name in [*variables, STEP] if should_load(name)}
    names = {name: stored for name, stored in names.items() if re.search(pattern, stored)}
    step = weights.step if names.pop(STEP, None) == STEP else 0
    if not names:
        raise UsageError(f"The filters leave no weight to load from {weights.name}. Loosen them.")
    if (count := config.settings.run.keep_decoder_layers) and config.request.needs_weights:
        names = shallow_decoder.stored_names(names, weights, count)
    return Load(locate.absolute_name(weights.name), names), step
