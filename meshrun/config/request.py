"""A run as it was asked for, on the command line or from Python, before any file is read."""

import dataclasses
from collections.abc import Sequence

from meshrun.config.statements import Assignment


@dataclasses.dataclass(frozen=True)
class Request:
    model_dir: str | None
    mode: str = "train"  # Or "predict", "score", "eval" or "export".
    pretrained: str | None = None
    data_files: Sequence[str] = ()  # What a command other than training reads.
    use_saved_config: bool = False  # Start from the model directory's operative config.
    needs_weights: bool = True  # A plan does without, and opens only what is on this machine.
    # These four are applied in this order, after the saved or pretrained settings.
    defaults: Sequence[Assignment] = ()
    gin_files: Sequence[str] = ()
    gin_params: Sequence[str] = ()
    flags: Sequence[Assignment] = ()

    stored_config: str | None = None  # A job's, from its folder. It comes after `gin_files`.

    gin_location_prefix: Sequence[str] = ()
    module_import: Sequence[str] = ()
    deprecated_gin_references: Sequence[str] = ()
    skip_unknown: bool = False
    lengths: tuple[int | None, int | None] = (None, None)  # Of inputs and targets, from flags.
    tpu_job_name: str | None = None
    command: Sequence[str] = ()  # Empty for a call from Python.
    is_original: bool = False  # From the original's command line or MtfModel, whose rules hold.

    @property
    def trains(self) -> bool:
        return self.mode == "train"

    @property
    def has_originals_limits(self) -> bool:
        """Whether texts are cut and decoded as in the original, which has no validation."""
        return self.is_original and not self.trains
