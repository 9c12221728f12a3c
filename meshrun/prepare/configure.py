"""The first stage of preparing: a request becomes a frozen gin config."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from meshrun.checkpoints.directory import FORMAT_FILE, OPERATIVE_CONFIG
from meshrun.checkpoints.weights import Weights
from meshrun.config import inheritance, obsolete
from meshrun.config.bindings import LIBRARIES, Bindings, empty_gin_config
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.config.request import Request
from meshrun.config.run_config import RunConfig
from meshrun.config.statements import Assignment, Import
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.libraries import compat
from meshrun.prepare import recipe, size_limits
from meshrun.settings import sections
from meshrun.settings.gin_names import Kind
from meshrun.settings.sections import Settings

DECODER, SAMPLER = "Bitransformer.decode", "Unitransformer.sample_autoregressive"


@dataclasses.dataclass(frozen=True)
class Config:
    request: Request
    bindings: Bindings
    values: RunConfig
    pretrained: Weights | None
    saved_folders: Sequence[str]  # Where each operative config that was read lies.
    starts_from_pretrained_config: bool
    scope: contextlib.ExitStack  # For libraries' state that must last as long as gin's does.

    @property
    def settings(self) -> Settings:
        return self.values.settings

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

    def is_own_folder(self, folder: str) -> bool:
        own = self.request.model_dir
        return bool(own) and _plain(folder) == _plain(str(own))

    def is_routine(self, origin: Origin) -> bool:
        """Whether a value from here may give way without a note, as nobody asked for it now."""
        folder, name = os.path.split(origin.where.rpartition(":")[0])
        is_own_config = name.endswith(OPERATIVE_CONFIG) and self.is_own_folder(folder)
        return origin.source == Source.DEFAULT or is_own_config

    def as_text(self, resolved: Mapping[str, Any], omitted: Sequence[str] = ()) -> str:
        """The operative config, without what belongs to this launch alone."""
        launch = [sections.PREFIX + name for name in sections.names_of(Kind.LAUNCH)]
        return self.bindings.as_gin(resolved, [*launch, "run.mesh_devices", *omitted])


def configure(request: Request, scope: contextlib.ExitStack) -> Config:
    """Owns gin's global config until `scope` unwinds."""
    scope.enter_context(empty_gin_config())
    gathered = inheritance.gather(request)
    # Libraries import optional packages late, and the working folder may be a downloaded model.
    if any(map(_imports_users_module, gathered.statements)) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file cannot hide a library.
    bindings = Bindings(request.skip_unknown)
    with compat.tfds_may_use_gcs(False):  # A module may register tasks as it is imported.
        _apply(bindings, gathered.statements, request)
    size_limits.check(bindings)
    if request.trains:
        recipe.settle(bindings, request)
    values = RunConfig(bindings)
    _settle_search(values)
    bindings.freeze()
    folder, cache_dirs = values.settings.tfds_data_dir, values.settings.task_cache_dirs
    is_on_gcs = any(str(path).startswith("gs://") for path in (request.model_dir, folder))
    scope.enter_context(compat.tfds_may_use_gcs(is_on_gcs))
    scope.enter_context(compat.seqio_folders(folder, cache_dirs))
    _check_engine(values.settings.engine)
    return Config(
        request,
        bindings,
        values,
        gathered.pretrained,
        gathered.saved_folders,
        gathered.starts_from_pretrained_config,
        scope,
    )


def _imports_users_module(statement: Assignment | Import) -> bool:
    if not isinstance(statement, Import) or statement.origin.is_stored:
        return False
    return statement.module.partition(".")[0] not in LIBRARIES


def _apply(bindings: Bindings, statements: Sequence[Assignment | Import], request: Request) -> None:
    translation = obsolete.translate(statements, request.deprecated_gin_references)
    for statement in translation.statements:
        bindings.apply(statement)
    bindings.check_stored_references()
    for what, names in (
        ("Translated obsolete names", translation.translated),
        ("Dropped obsolete names", translation.dropped),
        ("Skipped as unknown", bindings.skipped),
    ):
        if names:
            tell = console.detail if names is translation.translated else console.notice
            tell(f"{what}: {console.listed(dict.fromkeys(names), 8)}.")
    if bindings.get("pack_dataset.use_custom_ops"):
        console.notice("use_custom_ops needs tensor2tensor; using plain packing instead.")
        bindings.bind("pack_dataset.use_custom_ops", False, CHOSEN)


def _settle_search(values: RunConfig) -> None:
    bindings = values.bindings
    is_language_model = bindings.peek("run.model_type") in ("lm", "delimited_lm")
    for setting in ("temperature", "sampling_keep_top_k"):
        # Bitransformer.decode hides the sampler's bindings behind its own defaults.
        names = [f"{DECODER}.{setting}", f"{SAMPLER}.{setting}"]
        read, hidden = reversed(names) if is_language_model else names
        if bindings.origin(hidden).source > bindings.origin(read).source:
            bindings.bind(read, bindings.get(hidden), bindings.origin(hidden))
    beams = values.settings.n_best
    if beams > 1 and not bindings.origin(f"{DECODER}.beam_size").is_users:
        bindings.bind(f"{DECODER}.beam_size", beams, CHOSEN)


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
