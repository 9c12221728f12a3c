"""Turns a request into a run's configuration, and owns the global state that the run changes."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from meshrun import compat, console, storage
from meshrun.checkpoints import bundle, locate
from meshrun.checkpoints.directory import FORMAT_FILE, OPERATIVE_CONFIG, ModelDirectory
from meshrun.checkpoints.huggingface import HuggingFaceModel
from meshrun.compat import seqio
from meshrun.config import gin_files, obsolete, options
from meshrun.config.bindings import Bindings, empty_gin_config
from meshrun.config.origin import CHOSEN, Origin, Source
from meshrun.config.request import Request
from meshrun.config.run_config import RunConfig
from meshrun.config.statements import Assignment, Import
from meshrun.errors import UsageError

Statements = list[Assignment | Import]


class Session:
    def __init__(self, request: Request, cleanup: contextlib.ExitStack) -> None:
        self.request = request
        self.cleanup = cleanup  # Unwound when the run ends.
        self.directory = ModelDirectory(request.model_dir) if request.model_dir else None
        self._files = gin_files.GinFiles(request.gin_location_prefix)
        self.bindings = Bindings(request.skip_unknown)
        self._apply(self._statements())
        self.config = RunConfig(self.bindings, request.model_dir)
        self.options = self.config.options

    @property
    def model_directory(self) -> ModelDirectory:
        if self.directory is None:
            raise UsageError("This run needs a model directory. Give --model_dir.")
        return self.directory

    @property
    def saved_config_folders(self) -> list[str]:
        return self._files.saved_folders

    @property
    def continues_saved_run(self) -> bool:
        """Whether the saved config is one that the user means to run again as it is."""
        own = storage.absolute(self.request.model_dir or "")
        return not self.request.pretrained and any(
            folder == own or storage.is_file(os.path.join(folder, FORMAT_FILE))
            for folder in self.saved_config_folders
        )

    @functools.cached_property
    def pretrained(self) -> bundle.Bundle | HuggingFaceModel | None:
        name = self.request.pretrained
        if name and not self.request.needs_weights and self._is_only_a_config(name):
            return None
        return locate.open_weights(name, self.request.needs_weights) if name else None

    @functools.cached_property
    def initial_weights(self) -> bundle.Bundle | HuggingFaceModel | None:
        name = self.config.init_checkpoint
        if self.request.pretrained or not name:
            return self.pretrained
        if self.request.needs_weights:
            return locate.open_weights(name)
        with contextlib.suppress(UsageError):
            return locate.open_weights(name, with_weights=False) if storage.is_local(name) else None
        return None

    def _is_only_a_config(self, folder: str) -> bool:
        return storage.is_file(os.path.join(folder, OPERATIVE_CONFIG)) and not bundle.steps_in(
            folder
        )

    def _statements(self) -> Statements:
        request = self.request
        statements: Statements = [
            Import(module, Origin(Source.COMMAND, "--module_import"))
            for module in request.module_import
        ]
        statements += self._files.read(gin_files.DEFAULTS)
        if self.pretrained:
            statements += self._pretrained_settings(self.pretrained)
        elif request.pretrained:
            statements += self._saved_settings(request.pretrained)
        elif request.use_saved_config and self.directory:
            statements += self._saved_settings(self.directory.path)
        statements += request.defaults
        for name in request.gin_files:
            statements += self._files.read(name)
        for text in request.gin_params:
            statements += self._files.read_binding(text)
        return statements + list(request.flags)

    def _saved_settings(self, folder: str) -> Statements:
        path = os.path.join(folder, OPERATIVE_CONFIG)
        return self._files.read(path) if storage.is_file(path) else []

    def _pretrained_settings(self, weights: bundle.Bundle | HuggingFaceModel) -> Statements:
        if isinstance(weights, HuggingFaceModel):
            origin = Origin(Source.SAVED, f"{weights.name}'s config.json")
            return [Assignment(name, value, origin) for name, value in weights.bindings().items()]
        folder = locate.folder_of(weights)
        saved = self._saved_settings(folder)
        if not (saved or self.request.gin_files or self.request.gin_params):
            raise UsageError(
                f"{folder} has no {OPERATIVE_CONFIG} to say what model it is. "
                "Name the model with --gin_file, such as models/t5.1.1.base.gin."
            )
        # The other run's data options, and lengths fitted to its file, say nothing of this one.
        names = {s.name for s in saved if isinstance(s, Assignment)}
        stale = {name for name in names if name.startswith(options.PREFIX)}
        if options.PREFIX + "fitted_lengths" in names:
            stale |= {"run.sequence_length", "utils.run.sequence_length"}
        return [s for s in saved if not (isinstance(s, Assignment) and s.name in stale)]

    def _apply(self, statements: Sequence[Assignment | Import]) -> None:
        translation = obsolete.translate(statements, self.request.deprecated_gin_references)
        for statement in translation.statements:
            self.bindings.apply(statement)
        for what, names in (
            ("Translated obsolete names", translation.translated),
            ("Dropped obsolete names", translation.dropped),
            ("Skipped as unknown", self.bindings.skipped),
        ):
            if names:
                console.notice(f"{what}: {console.listed(dict.fromkeys(names), 8)}.")
        if self.bindings.get("pack_dataset.use_custom_ops"):
            console.notice("use_custom_ops needs tensor2tensor; using plain packing instead.")
            self.bindings.bind("pack_dataset.use_custom_ops", False, CHOSEN)


@contextlib.contextmanager
def open_session(request: Request) -> Iterator[Session]:
    if request.module_import and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that a stray file cannot hide a library.
    paths = (request.model_dir, request.tfds_data_dir)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(empty_gin_config())
        cleanup.enter_context(compat.tfds_may_use_gcs(any(map(_is_on_gcs, paths))))
        if request.tfds_data_dir:
            seqio.set_tfds_data_dir_override(request.tfds_data_dir)
        seqio.add_global_cache_dirs(list(request.task_cache_dirs))
        session = Session(request, cleanup)
        _check_engine(session.options.engine)
        yield session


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


def _is_on_gcs(path: Any) -> bool:
    return str(path).startswith("gs://")
