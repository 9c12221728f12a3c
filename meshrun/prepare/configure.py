"""The first stage of preparing: a resolved request becomes a frozen gin config."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.checkpoints import Weights
from meshrun.checkpoints.directory import FORMAT_FILE, OPERATIVE_CONFIG
from meshrun.config import inheritance, resolve, run_config
from meshrun.config.bindings import Bindings, empty_gin_config
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.libraries import compat
from meshrun.prepare import recipe, shallow_decoder
from meshrun.settings import CHOSEN, FIELDS, Origin, Request, Section, Settings, Source


@dataclasses.dataclass(frozen=True)
class Config:
    request: Request
    settings: Settings
    bindings: Bindings
    values: run_config.RunConfig
    pretrained: Weights | None
    saved_folders: Sequence[str]  # Where each operative config that was read lies.
    starts_from_pretrained_config: bool
    scope: contextlib.ExitStack  # For libraries' state that must last as long as gin's does.

    @property
    def is_cacheable(self) -> bool:
        """A caller from Python may have changed anything in its process."""
        return bool(self.request.command) and self.bindings.uses_only_libraries()

    @property
    def continues_saved_run(self) -> bool:
        """Whether the saved config is one that the user means to run again as it is."""
        return not self.request.pretrained and any(
            self.is_own_folder(folder) or storage.is_file(os.path.join(folder, FORMAT_FILE))
            for folder in self.saved_folders
        )

    @property
    def has_teacher(self) -> bool:
        """Whether there is a --teacher, or the model is Mesh-TF's own student and teacher."""
        return bool(self.settings.run.teacher) or self.values.model_type == "bi_student_teacher"

    def is_own_folder(self, folder: str) -> bool:
        own = self.request.model_dir
        return bool(own) and _plain(folder) == _plain(str(own))

    def is_routine(self, origin: Origin) -> bool:
        """Whether a value from here may give way without a note, as nobody asked for it now."""
        folder, name = os.path.split(origin.where.rpartition(":")[0])
        is_own_config = name.endswith(OPERATIVE_CONFIG) and self.is_own_folder(folder)
        return origin.source == Source.DEFAULT or is_own_config

    def as_text(self, resolved: Mapping[str, Any], omitted: Sequence[str] = ()) -> str:
        """Returns the operative config, without what belongs to this launch alone."""
        unsaved = (f for f in FIELDS.values() if f.section is Section.LAUNCH or not f.is_saved)
        names = [*(field.gin_name for field in unsaved), "run.mesh_devices", *omitted]
        return self.bindings.as_gin(resolved, names)


def configure(resolved: resolve.Resolved, scope: contextlib.ExitStack) -> Config:
    """Binds the statements in gin, whose global config it owns until `scope` unwinds."""
    request = resolved.request
    scope.enter_context(empty_gin_config())
    # Libraries import optional packages late, and the working folder may be a downloaded model.
    if (
        any(not one.origin.is_stored for one in resolved.own_imports)
        and os.getcwd() not in sys.path
    ):
        sys.path.append(os.getcwd())  # Last, so that a stray file cannot hide a library.
    bindings = _bind(resolved)
    settings = _with_gins_values(resolved, bindings)
    run_config.check_model_size(bindings)
    if request.trains:
        recipe.bind_dropout(bindings, request, settings)
        shallow_decoder.bind(bindings, settings)
    for name in ("temperature", "keep_top_k"):  # For whatever reads gin: a predict_fn, Estimator.
        twins = resolve.gin_names_of(FIELDS[name])
        is_language_model = bindings.peek("run.model_type") in ("lm", "delimited_lm")
        read, hidden = reversed(twins) if is_language_model else twins
        if bindings.origin(hidden).source > bindings.origin(read).source:
            bindings.bind(read, bindings.get(hidden), bindings.origin(hidden))
    bindings.freeze()

    folder, cache_dirs = settings.run.tfds_data_dir, settings.run.task_cache_dirs
    is_on_gcs = any(str(path).startswith("gs://") for path in (request.model_dir, folder))
    scope.enter_context(compat.tfds_may_use_gcs(is_on_gcs))
    scope.enter_context(compat.seqio_folders(folder, cache_dirs))
    _check_engine(settings.launch.engine)
    values = run_config.RunConfig(bindings)
    values.use_settings("run", "batch", "devices", "internal")
    return Config(
        request,
        settings,
        bindings,
        values,
        inheritance.open_pretrained(request, settings.launch.lora_base),
        resolved.saved_folders,
        resolved.starts_from_pretrained_config,
        scope,
    )


def _bind(resolved: resolve.Resolved) -> Bindings:
    bindings = Bindings(resolved.request.skip_all_gin_unknowns)
    with compat.tfds_may_use_gcs(False):  # A module may register tasks as it is imported.
        for statement in resolved.statements:
            bindings.apply(statement)
    bindings.check_stored_references()
    if bindings.skipped:
        console.notice(f"Skipped as unknown: {console.listed(dict.fromkeys(bindings.skipped), 8)}.")
    if bindings.get("pack_dataset.use_custom_ops"):
        console.notice("use_custom_ops needs tensor2tensor; using plain packing instead.")
        bindings.bind("pack_dataset.use_custom_ops", False, CHOSEN)
    return bindings


def _with_gins_values(resolved: resolve.Resolved, bindings: Bindings) -> Settings:
    """Completes the settings whose values are gin's constants or calls."""
    settings = resolved.settings
    for name, gin_name in resolved.left_to_gin.items():
        field, origin = FIELDS[name], bindings.origin(gin_name)
        with resolve.tolerating_gins_forms(field):
            value = bindings.get(gin_name, field.default, counts_as_read=False)
            settings = settings.updated(**{name: field.validate(value, origin)})
    return settings


def _check_engine(engine: str) -> None:
    if engine == "estimator" and not compat.HAS_ESTIMATOR:
        raise UsageError(
            f"TensorFlow {compat.tf.__version__} has no Estimator. In meshrun's folder, run "
            "tools/estimator/install, and then use .venv-estimator/bin/meshrun."
        )
    if engine != "estimator" and compat.HAS_ESTIMATOR:
        raise UsageError(
            f"On TensorFlow {compat.tf.__version__}, only --engine=estimator works. Add it."
        )


def _plain(folder: str) -> str:
    return storage.absolute(folder).rstrip("/")
