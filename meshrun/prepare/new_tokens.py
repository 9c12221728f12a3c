"""Gives a new run's vocabulary what its targets need, and says which ids are new to the weights."""

import contextlib

from meshrun.checkpoints import ModelDirectory, Weights, adapters
from meshrun.data.batches import file_data
from meshrun.data.tokenizers import Vocabularies, added_tokens, coverage, round_trip
from meshrun.io import console, observations
from meshrun.job.spec import TrainFiles
from meshrun.prepare import vocabulary_choice
from meshrun.prepare.configure import Config
from meshrun.settings import Settings
from meshrun.training.resume import ResumePoint


def are_wanted(config: Config) -> bool:
    """Whether a new run must have a vocabulary that covers its text."""
    return not (config.request.is_original or config.settings.run.keep_vocabulary)


def for_files(
    config: Config, vocabularies: Vocabularies, files: TrainFiles, settings: Settings
) -> Vocabularies:
    """Returns vocabularies that can write every target. A run that has begun keeps its own."""
    if not are_wanted(config) or _has_begun(config):
        return vocabularies
    gaps = _gaps(settings, vocabularies, files)
    gaps.require_script()
    if not gaps.lost:
        return vocabularies
    if reason := _why_fixed(config, vocabularies):
        gaps.require_none(f"{reason} Name a --vocabulary that has them. {coverage.TO_KEEP}")
    completed = Vocabularies.shared(
        added_tokens.with_lost_text(vocabularies.targets, sorted(gaps.lost))
    )
    console.say(f"Adding to the vocabulary, for the targets: {round_trip.named(gaps.lost)}.")
    _gaps(settings, completed, files).require_none(f"Take that out of the data. {coverage.TO_KEEP}")
    vocabulary_choice.fit_table(config, completed)
    return completed


def ids(
    config: Config,
    vocabularies: Vocabularies,
    initial: Weights | None,
    resumed: ResumePoint | None,
    kept: int,
) -> tuple[int, ...]:
    """Returns `ModelSpec.new_token_ids`. `initial` is what a new run starts from.

    `kept` is how many of its tokens are left, if it is trimmed.
    """
    if resumed:
        return tuple(resumed.record.get(adapters.RECORD_KEY, {}).get("token_ids", ()))
    if not (initial and vocabularies.is_shared and vocabularies.specs):
        return ()
    before = vocabulary_choice.before_adding(config, initial)
    added = range(kept or before.targets.size, vocabularies.targets.size) if before else ()
    has_added = added_tokens.has_added_tokens(vocabularies.targets)
    goes_on = isinstance(initial, adapters.Adapted) and config.settings.run.lora_rank
    trained = initial.record.token_ids if isinstance(initial, adapters.Adapted) and goes_on else ()
    return (*trained, *(added if has_added else ()))


def _has_begun(config: Config) -> bool:
    folder = config.request.model_dir
    with observations.recording(None):  # A cached job is compared with its directory on each use.
        return bool(folder and ModelDirectory(folder).steps())


def _gaps(settings: Settings, vocabularies: Vocabularies, files: TrainFiles) -> coverage.Gaps:
    with contextlib.closing(file_data.training_store(files, vocabularies, settings)) as store:
        return coverage.Gaps.on_all_hosts([store.summary])


def _why_fixed(config: Config, vocabularies: Vocabularies) -> str | None:
    if config.settings.launch.engine == "estimator":
        return "The estimator engine cannot add to it."
    if not vocabularies.is_shared or config.has_teacher:
        return "A model with two vocabularies or a teacher is given no tokens unasked."
    if not added_tokens.can_be_completed(vocabularies.targets):
        return "Only a unigram tokenizer like T5's takes new tokens and keeps the spaces right."
    return None
