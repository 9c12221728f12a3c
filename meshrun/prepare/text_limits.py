"""How long a trained model's inputs and predictions may be, and at which limits they are cut.

A text is cut only at a length that the user gives now, or to which training cut its pairs. At any
other limit, a longer text stops the run.
"""

import dataclasses
from collections.abc import Mapping

from meshrun.data.batches import FileData, row_shapes, statistics
from meshrun.job.spec import Limits, ModelSpec
from meshrun.layout.batching import DEFAULT_OUTPUT_LIMIT, USUAL_LENGTH
from meshrun.prepare import training_data
from meshrun.prepare.configure import Config
from meshrun.prepare.row_lengths import LENGTHS
from meshrun.settings import Settings

_FEATURES = ("inputs", "targets")


def cuts_in_training(data: training_data.Data) -> dict[str, int | None]:
    """Returns the settings that record the lengths to which training pairs are cut, if any are."""
    longest: Mapping[str, int] = {}
    if isinstance(data.opened, FileData) and not data.opened.is_text:
        longest = row_shapes.longest_of(data.opened.histograms, data.lengths)
    cut = {name: data.lengths[name] for name in longest if longest[name] > data.lengths[name]}
    return {f"cut_{name}_at": cut.get(name) for name in _FEATURES}


def after_training(
    model: ModelSpec, trained: Mapping[str, int], settings: Settings, longest: int | None
) -> Limits:
    """Returns the limits of a model that was trained at these lengths.

    `longest` is the most that it can read by default, or None if it is tied to its lengths.
    """
    if longest is None:
        limits = _of_training(model, trained, settings.run.fitted_lengths)
    else:
        lengths = {name: max(longest, *trained.values()) for name in _FEATURES}
        limits = Limits(lengths, max(DEFAULT_OUTPUT_LIMIT, trained["targets"]))
    return limits.cut_to(settings.model.cut_lengths)


def for_use(config: Config, model: ModelSpec, longest: int | None) -> Limits:
    """Returns the limits for predicting, scoring, evaluating or exporting."""
    request, is_inherited = config.request, config.bindings.origin(LENGTHS).is_inherited
    bound = training_data.sequence_lengths(config) or {"targets": USUAL_LENGTH}
    bound = {"inputs": bound["targets"], **bound}
    if request.has_originals_limits:
        limits = _as_the_original(config, model, bound)
        return dataclasses.replace(limits, cuts=(*_FEATURES, "outputs"))
    limits = after_training(model, bound, config.settings, longest)
    if not is_inherited and config.values.sequence_length:
        limits = dataclasses.replace(limits, lengths=bound, cuts=(*limits.cuts, *_FEATURES))
    return limits.cut_to(config.settings.run.given_lengths)


def for_validation(
    model: ModelSpec,
    trained: Mapping[str, int],
    settings: Settings,
    longest: int | None,
    reads_pairs: bool,
) -> Limits:
    """Returns the limits that `meshrun eval` will have.

    Plain text and a task's examples are made to the training lengths, and keep those.
    """
    # Shaped rows just hold the training data, and other examples may be a little longer.
    roomy = {name: statistics.round_length(trained[name]) for name in settings.run.shaped_lengths}
    rows = {"inputs": trained["targets"], **trained, **roomy}
    if longest is None:
        return Limits(rows, rows["targets"])
    limits = after_training(model, trained, settings, longest)
    return limits if reads_pairs else Limits(rows, limits.decode_length)


def _of_training(model: ModelSpec, trained: Mapping[str, int], were_fitted: bool) -> Limits:
    lengths = {"inputs": trained["targets"], **trained}
    if not model.has_encoder:
        return Limits(lengths, lengths["targets"])
    longest = max(lengths.values())
    if were_fitted:  # They fitted one file, and are no limit of the model's.
        longest = statistics.round_length(longest)
        return Limits(dict.fromkeys(lengths, max(longest, USUAL_LENGTH)), longest)
    return Limits({"inputs": lengths["inputs"], "targets": longest}, longest)


def _as_the_original(config: Config, model: ModelSpec, bound: dict[str, int]) -> Limits:
    if not model.has_encoder:
        return Limits(bound, bound["targets"])
    if not (config.request.use_saved_config and config.bindings.origin(LENGTHS).is_inherited):
        # The original decodes as many tokens as the inputs have room for.
        return Limits(bound, config.settings.run.target_sequence_length or bound["inputs"])
    limits = _of_training(model, bound, config.settings.run.fitted_lengths)
    return limits.cut_to(config.settings.run.given_lengths)
