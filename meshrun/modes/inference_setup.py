"""From a session to a trained model and the checkpoints to use it with."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshrun import console, hosts
from meshrun.checkpoints import bundle, selection
from meshrun.checkpoints.bundle import Bundle, Weights
from meshrun.checkpoints.directory import ModelDirectory
from meshrun.errors import UsageError
from meshrun.modes import training_data
from meshrun.modes.job import Job
from meshrun.modes.runner import Runner
from meshrun.modes.session import Session
from meshrun.modes.text_model import TextModel
from meshrun.modes.vocabulary_choice import choose_vocabularies
from meshrun.reports import metrics

_DEFAULT_LENGTH = 512


class Checkpoint(NamedTuple):
    step: int
    weights: Weights


@dataclasses.dataclass(frozen=True)
class Inference:
    job: Job
    model: TextModel
    checkpoints: Iterator[Checkpoint]

    def each_checkpoint(self) -> Iterator[int]:
        """Puts each checkpoint's weights in place in turn, and yields its step."""
        for step, weights in self.checkpoints:
            self.model.runner.use(weights)
            yield step
            self.model.report_counts()


def checkpoints(session: Session, name: str, only_one: bool) -> Iterator[Checkpoint]:
    """Those that the binding `name` selects. Where only one can be used, None is the last."""
    if weights := session.pretrained:
        return iter([Checkpoint(bundle.step_of(weights), weights)])
    config, directory = session.config, session.directory
    if directory is None:
        raise UsageError("There is no model to use. Give --model_dir or --pretrained.")
    if paths := session.bindings.get("infer_model.checkpoint_paths"):
        return (Checkpoint(bundle.step_of(weights), weights) for weights in map(Bundle, paths))
    wanted = config.value(
        name, None, selection.is_selection, "a step, a list of steps, -1, 'best' or 'all'"
    )
    wanted = _with_best(directory, wanted, is_users=session.bindings.origin(name).is_users)
    steps = selection.select(
        directory,
        selection.LATEST if only_one and wanted is None else wanted,
        config.count("get_checkpoint_iterator.skip_until", 0, least=-1),
        config.count("get_checkpoint_iterator.stop_after", None),
    )
    if only_one:
        first, *others = steps
        if others:
            listed = console.listed([first, *others])
            raise UsageError(
                f"This mode uses one checkpoint, and {name} selects {listed}. Name one."
            )
        steps = iter([first])
    return (Checkpoint(step, Bundle(directory.prefix(step))) for step in steps)


def _with_best(directory: ModelDirectory, wanted: Any, is_users: bool) -> Any:
    steps = directory.steps()
    best = hosts.from_first(metrics.best_step(directory.path, steps))
    if wanted == selection.BEST:
        if best is None:
            raise UsageError(
                f"{directory.path} has no best checkpoint. Train with --keep_best, or name a step."
            )
        return best
    if wanted == selection.LATEST and not is_users and best not in (None, *steps[-1:]):
        console.notice(f"Using the last checkpoint. --checkpoint_step=best uses step {best:,}.")
    return wanted


def set_up(
    session: Session,
    mode: str,
    task: Any = None,
    only_one: bool = False,
    selection_name: str = "run.eval_checkpoint_step",
) -> Inference:
    job = Job(session, mode)
    selected = checkpoints(session, selection_name, only_one)
    first = next(selected, None)
    if first is None:
        raise UsageError("No checkpoint lies between skip_until and stop_after. Widen them.")
    vocabularies = choose_vocabularies(session, task, first.weights)
    model = job.model(vocabularies)
    lengths, decode_length = _lengths(session, model.has_encoder)
    text_model = TextModel(
        session.config, Runner(job, model), model, vocabularies, lengths, decode_length
    )
    return Inference(job, text_model, itertools.chain([first], selected))


def _lengths(session: Session, has_encoder: bool) -> tuple[dict[str, int], int]:
    """The most tokens of inputs and of targets, and the default limit on decoding."""
    were_inherited = session.bindings.origin("run.sequence_length").is_inherited
    lengths = training_data.sequence_lengths(session) or {"targets": _DEFAULT_LENGTH}
    lengths.setdefault("inputs", lengths["targets"])
    if not has_encoder:
        return lengths, lengths["targets"]
    if not (session.request.use_saved_config and were_inherited):
        # The original decodes as many tokens as the inputs have room for.
        return lengths, session.request.lengths[1] or lengths["inputs"]
    input_flag, target_flag = session.request.lengths
    longest = target_flag or max(lengths.values())
    if session.options.fitted_lengths:  # They fitted one file, and are no limit of the model's.
        lengths = dict.fromkeys(lengths, _DEFAULT_LENGTH)
    return {
        "inputs": input_flag or lengths["inputs"],
        "targets": target_flag or max(lengths.values()),
    }, longest
