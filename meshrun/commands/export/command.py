"""Exports a checkpoint in one of the formats of the table."""

import dataclasses
import importlib.util
import os
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meshrun.checkpoints import Weights, trimmed
from meshrun.commands import requests
from meshrun.errors import UsageError
from meshrun.io import console, storage
from meshrun.job import Job, Variable
from meshrun.launch import inputs, route
from meshrun.launch.site import Site
from meshrun.libraries import quiet
from meshrun.models import export_formats
from meshrun.settings import Request

if TYPE_CHECKING:
    from meshrun.inference.trained_model import Checkpoint


class Export(NamedTuple):
    """What a format's writer is given."""

    job: Job
    checkpoint: "Checkpoint"
    folder: str
    site: Site

    @property
    def weights(self) -> Weights:
        """The checkpoint's, with only the tokens that are exported."""
        return trimmed.with_tokens(self.checkpoint.weights, self.job.model.kept_token_ids)

    def values(self, variables: dict[str, Variable]) -> dict[str, np.ndarray]:
        """Returns the checkpoint's values of these variables."""
        from meshrun.checkpoints import restore

        sources = restore.for_inference(self.weights, variables, self.job.is_original)
        return {n: np.asarray(value, variables[n].dtype) for n, value in sources.values(variables)}


def run(flags: requests.Flags) -> None:
    folder = flags.export_dir
    if storage.is_file(folder) or storage.names_in(folder):
        raise UsageError(f"{folder} exists and is not empty. Export to a new folder.")
    storage.check_writable(folder)
    if flags.quantization and flags.format != "ctranslate2":
        raise UsageError("--quantization is only for --format=ctranslate2. Give that, or drop it.")
    if flags.format == "ctranslate2" and not importlib.util.find_spec("ctranslate2"):
        raise UsageError("That format needs CTranslate2. Install it: pip install ctranslate2")
    request = dataclasses.replace(
        requests.inference(flags, "export"),
        export_format=flags.format,
        quantization=flags.quantization or "float32",
    )
    with route.launch(request) as site:
        _write(site, route.get_job(site), folder)


def export_with_timestamp(request: Request, export_format: str) -> str:
    """Exports as the original's modes do, to a new folder that is named by the time."""
    with Site(dataclasses.replace(request, mode="export", export_format=export_format)) as site:
        config = route.live_config(site)
        parent = config.values.text("run.export_path") or request.model_dir
        if not parent:
            raise UsageError("There is nowhere to export to. Give --model_dir or run.export_path.")
        stamp = int(time.time())
        while storage.exists(folder := os.path.join(parent, str(stamp))):
            stamp += 1
        _write(site, inputs.complete(site.builder.preparer.draft(site.look).for_export()), folder)
    return folder


def _write(site: Site, job: Job, folder: str) -> None:
    from meshrun.commands.export import comparison
    from meshrun.inference.trained_model import checkpoints

    request, base = site.request, job.settings.launch.lora_base
    checkpoint = next(
        checkpoints(job.checkpoints, request.model_dir, request.pretrained, True, base)
    )
    form, export = (
        export_formats.named(str(request.export_format)),
        Export(job, checkpoint, folder, site),
    )
    quiet.import_quietly(form.writer)(export)
    if not job.is_from_folder:
        site.builder.preparer.config_of(job).bindings.report_unread()
    console.say(f"Exported step {checkpoint.step:,} to {folder}.")
    comparison.run(export, form)
