"""The four kinds of setting, which decide what a later run inherits from a saved config."""

import enum
import re
from collections.abc import Mapping


class Kind(enum.Enum):
    MODEL = "model"  # Inherited by everything.
    RUN = "run"  # Inherited by a resume.
    DATA = "data"  # Inherited by whatever reads the same file.
    LAUNCH = "launch"  # Inherited by nothing.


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
    rf"(\w+\.)?dropout_rate|get_variable_dtype\.\w+|{DECODING}"
    r"|run\.(layout_rules|vocabulary|predict_fn)|get_vocabulary\.\w+"
)
# The first match decides.
_GIN_NAMES = (
    (r"run\.(model_type|vocabulary|layout_rules|predict_fn)", Kind.MODEL),
    (r"run\.(mesh_shape|mesh_devices|autostack)", Kind.LAUNCH),
    (r"(tpu_mesh_shape|serialize_num_microbatches|SimdMeshImpl)\.\w+", Kind.LAUNCH),
    (r"run\.\w+|tokens_per_batch|Unitransformer\.loss_denominator", Kind.RUN),
    (f"{OPTIMIZER}|{TASK}|{_SCHEDULES}|{_WARM_START}", Kind.RUN),
)


def matches(pattern: str, name: str) -> bool:
    """Whether a gin name fits a pattern, whatever its scope and its module's path."""
    selector = name.rpartition("/")[2]
    plain = ".".join(selector.split(".")[-2:]) if "." in selector else name
    return bool(re.fullmatch(pattern, plain))


def kind_of_gin_name(name: str) -> Kind:
    """A name that is not in the table is taken to shape the model, as users' layers do."""
    return next((kind for pattern, kind in _GIN_NAMES if matches(pattern, name)), Kind.MODEL)


def changes_to_model(changes: Mapping[str, str]) -> list[str]:
    """Of changes by their gin name, those that may alter what the weights mean."""
    return [
        change
        for name, change in changes.items()
        if not name.startswith("meshrun/")
        and kind_of_gin_name(name) is Kind.MODEL
        and not matches(_LEAVE_WEIGHTS_ALONE, name)
    ]
