"""A job's model, with the checkpoints that it is to use."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from meshrun.checkpoints import ModelDirectory, Weights, selection, stores
from meshrun.errors import UsageError
from meshrun.inference.runner import Runner
from meshrun.inference.text_model import TextModel
from meshrun.io import console
from meshrun.job.spec import CheckpointChoice
from meshrun.models import locate
from meshrun.runtime.xla.placed_job import PlacedJob
from meshrun.settings import Settings
from meshrun.telemetry import plan_table


class Checkpoint(NamedTuple):
    step: int
    weights: Weights


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    settings: Settings
    model: TextModel
    checkpoints: Iterator[Checkpoint]

    def each_checkpoint(self) -> Iterator[int]:
        """Puts each checkpoint's weights in place in turn, and yields its step."""
        for step, weights in self.checkpoints:
            self.model.runner.use(weights)
            self.model.restart_samples()
            yield step
            self.model.report_counts()


def open_model(placed: PlacedJob, pretrained: str | None, only_one: bool) -> TrainedModel:
    job = placed.job
    assert job.inference is not None
    base = job.settings.launch.lora_base
    selected = checkpoints(job.checkpoints, placed.model_dir, pretrained, only_one, base)
    limits = job.inference.lengths
    lengths = plan_table.in_words({"inputs": limits["inputs"]} if job.mode == "embed" else limits)
    rows = {"batch": f"up to {job.plan.microbatch_size} sequences ({lengths})"}
    plan_table.show(job, rows, is_brief=True)
    model = TextModel(Runner(placed), placed.vocabularies, job.inference)
    return TrainedModel(job.settings, model, selected)


def checkpoints(
    choice: CheckpointChoice,
    model_dir: str | None,
    pretrained: str | None,
    only_one: bool,
    lora_base: str | None = None,
) -> Iterator[Checkpoint]:
    """Returns the chosen checkpoints, at least one. With `only_one`, None chooses the last."""
    if pretrained or choice.paths:
        found = [locate.open_weights(pretrained, base=lora_base)] if pretrained else []
        stored = map(stores.open_checkpoint, choice.paths)
        found = found or [locate.with_base(weights, lora_base) for weights in stored]
        found[0].shapes  # noqa: B018  So that unreadable weights are refused before compiling.
        selection.say_if_best(found[0])
        return (Checkpoint(weights.step, weights) for weights in found)
    assert model_dir is not None
    directory = ModelDirectory(model_dir)
    wanted = selection.LATEST if only_one and choice.steps is None else choice.steps
    steps = selection.select(directory, wanted, choice.skip_until, choice.stop_after)
    first = next(steps, None)
    if first is None:
        raise UsageError("No checkpoint lies between skip_until and stop_after. Widen them.")
    if only_one and (others := list(steps)):
        listed = console.listed([first, *others])
        raise UsageError(
            f"This mode uses one checkpoint, and {choice.setting} selects {listed}. Name one."
        )
    return (
        Checkpoint(step, locate.with_base(directory.checkpoint(step), lora_base))
        for step in itertools.chain([first], steps)
    )
