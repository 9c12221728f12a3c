"""What was asked for, on the command line or from Python, before any file is read."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.settings.statements import Assignment

# The flags that only gin can follow. Each is a field of the request.
GIN_FLAGS = (
    *("gin_file", "gin_param", "gin_location_prefix"),
    *("additional_deprecated_gin_references", "skip_all_gin_unknowns"),
)


@dataclasses.dataclass(frozen=True)
class Request:
    model_dir: str | None
    mode: str = "train"  # Or "predict", "score", "eval", "embed" or "export".
    pretrained: str | None = None
    job_folder: str | None = None  # What `meshrun prepare` wrote.
    checkpoint_step: int | str | None = None
    data_files: Sequence[str] = ()  # What a command other than training reads.
    reads_pairs: bool = False  # Whether those files must have targets as well as inputs.
    export_format: str | None = None
    quantization: str = "float32"  # Of an export for CTranslate2.
    use_saved_config: bool = False  # Start from the model directory's operative config.
    runs_later: bool = False  # For `prepare` and `plan`, which take no lock.
    target: str | None = None  # The devices that it will run on then, if not this machine's.
    needs_weights: bool = True  # A plan does without, and opens only what is on this machine.

    # These six are applied in this order, after the inherited settings.
    defaults: Sequence[Assignment] = ()
    gin_file: Sequence[str] = ()
    stored_config: str | None = None  # A job's, from its folder.
    gin_param: Sequence[str] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Flags or keywords.
    bindings: Sequence[Assignment] = ()

    gin_location_prefix: Sequence[str] = ()
    module_import: Sequence[str] = ()
    additional_deprecated_gin_references: Sequence[str] = ()
    skip_all_gin_unknowns: bool = False
    tpu_job_name: str | None = None
    command: Sequence[str] = ()  # Empty for MtfModel.
    is_original: bool = False  # From the original's command line or MtfModel, whose rules hold.
    # The user's own code. It is never saved, so that no stored config can have code run.
    metrics: Sequence[Any] = ()  # Further ones for validation: names, or functions.
    callbacks: Sequence[Any] = ()

    @property
    def trains(self) -> bool:
        return self.mode == "train"

    @property
    def step_binding(self) -> str:
        """The gin name that chooses the checkpoint to use."""
        return f"run.{'export' if self.mode == 'export' else 'eval'}_checkpoint_step"

    @property
    def has_originals_limits(self) -> bool:
        """Whether texts are cut and decoded as in the original, which has no validation."""
        return self.is_original and not self.trains
