"""Sorts gin names into sections, which decide what a later run inherits from a saved config."""

import re
from collections.abc import Mapping

from meshrun.settings.fields import ALWAYS_INHERITED, PREFIX, Section
from meshrun.settings.sections import FIELDS

# Patterns for `configurable.parameter`, or for a macro's name.
OPTIMIZER = r"run\.optimizer|\w+Optimizer\.\w+|adafactor_decay_rate_\w+\.\w+"
TASK = (
    r"MIXTURE_NAME|run\.(train_dataset_fn|dataset_split)|meshrun/(tfds_data_dir|task_cache_dirs)"
    r"|(mesh_\w+_dataset_fn|tsv_dataset_fn|pack_dataset|packed_parallel_tsv_dataset)\.\w+"
)
DECODING = r"(decode|sample_autoregressive)\.\w+"
_SCHEDULES = (
    r"(learning_rate_schedule_noam|product_learning_rate|slanted_triangular|truncated_rsqrt"
    r"|constant|constant_learning_rate|linear_decay|linear_decay_learning_rate|linear_warmup"
    r"|auto_train_steps)\.\w+"
)
_WARM_START = (
    r"(tpu_estimator_model_fn|init_checkpoint_variable_mapping|should_load_variable"
    r"|flexible_ckpt_init_mapping)\.\w+|init_checkpoint"
)
# A model passes these on, yet they leave its weights' meaning as it is.
_LEAVE_WEIGHTS_ALONE = (
    r"(\w+\.)?dropout_rate|get_variable_dtype\.\w+"
    r"|run\.(layout_rules|vocabulary|predict_fn)|get_vocabulary\.\w+"
)
# The first match decides.
_GIN_NAMES = (
    (r"run\.(model_type|vocabulary|layout_rules|predict_fn)", Section.MODEL),
    (r"run\.(mesh_shape|mesh_devices|autostack)", Section.LAUNCH),
    (r"(tpu_mesh_shape|serialize_num_microbatches|SimdMeshImpl)\.\w+", Section.LAUNCH),
    (rf"{OPTIMIZER}|run\.learning_rate_schedule|{_SCHEDULES}", Section.OPTIMIZER),
    (r"run\.\w+|tokens_per_batch|Unitransformer\.loss_denominator", Section.RUN),
    (f"{TASK}|{_WARM_START}", Section.RUN),
    (DECODING, Section.DECODING),
)


def matches(pattern: str, name: str) -> bool:
    """Whether a gin name fits a pattern, whatever its scope and its module's path."""
    selector = name.rpartition("/")[2]
    plain = ".".join(selector.split(".")[-2:]) if "." in selector else name
    return bool(re.fullmatch(pattern, plain))


def short_name(name: str) -> str:
    """Returns a gin name without its module's path, of which gin writes a varying part."""
    scope, slash, selector = name.rpartition("/")
    return scope + slash + ".".join(selector.split(".")[-2:])


def section_of(name: str) -> Section:
    """Returns a gin name's section. Unknown names, such as a user's layer's, are the model's."""
    if name.startswith(PREFIX) and (field := FIELDS.get(name.removeprefix(PREFIX))):
        return field.section
    return next((kind for pattern, kind in _GIN_NAMES if matches(pattern, name)), Section.MODEL)


def is_always_inherited(name: str) -> bool:
    return section_of(name) in ALWAYS_INHERITED


def changes_to_model(changes: Mapping[str, str]) -> list[str]:
    """Returns those of the changes, keyed by gin name, that may alter what the weights mean."""
    return [
        change
        for name, change in changes.items()
        if not name.startswith(PREFIX)
        and section_of(name) is Section.MODEL
        and not matches(_LEAVE_WEIGHTS_ALONE, name)
    ]
