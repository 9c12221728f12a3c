"""Settles the lengths of the rows that a file of pairs is packed into."""

import dataclasses
from collections.abc import Callable, Mapping

from meshrun.cluster import hosts
from meshrun.data.batches import file_data, row_shapes, statistics
from meshrun.data.batches.mixture import Mixture
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.tokenizers import Vocabularies
from meshrun.errors import UsageError
from meshrun.layout import RowCost
from meshrun.prepare.configure import Config
from meshrun.settings import PREFIX, Source, saved_config, sections

LENGTHS = "run.sequence_length"
FITTED = PREFIX + "fitted_lengths"
SHAPED = PREFIX + "shaped_lengths"
_LONGEST_UNASKED = 2048  # Attention costs so much beyond it that the user has to choose.


@dataclasses.dataclass(frozen=True)
class Context:
    """What the lengths depend on, beside the config and the data."""

    platform: str
    # Builds the model at these lengths. None where its rows must keep round lengths.
    cost_of: Callable[[Vocabularies, dict[str, int]], RowCost | None]
    resumed_config: str | None = None


@dataclasses.dataclass(frozen=True)
class Rows:
    lengths: dict[str, int]
    are_fitted: bool = False
    shaped: tuple[str, ...] = ()  # As `Settings.run.shaped_lengths`.

    @property
    def bindings(self) -> dict[str, object]:
        """What the saved config says of fitted rows."""
        return {LENGTHS: self.lengths, FITTED: True} | (
            {SHAPED: self.shaped} if self.shaped else {}
        )

    def applied_to(self, asked: sections.Settings) -> sections.Settings:
        fitted = asked.run.fitted_lengths or self.are_fitted
        return asked.updated(fitted_lengths=fitted, shaped_lengths=self.shaped)


def are_unchosen(config: Config) -> bool:
    """Whether the lengths are Mesh-TF's default, or those of the pretrained model's own run."""
    source = config.bindings.origin(LENGTHS).source
    return source == Source.DEFAULT or (
        source == Source.SAVED and config.starts_from_pretrained_config
    )


def settle(
    config: Config,
    store: TokenStore | Mixture,
    bound: dict[str, int],
    vocabularies: Vocabularies,
    context: Context,
) -> Rows:
    """Returns the user's lengths, a resumed run's, or else those that suit the data."""
    longest = row_shapes.longest_of(store.summary["histograms"], bound)
    flags = config.settings.run.given_lengths
    is_left_open = are_unchosen(config) or config.bindings.origin(LENGTHS).is_inherited
    given = flags if is_left_open else bound
    if earlier := _shaped_earlier(config, bound, context.resumed_config):
        return _kept(earlier, given, longest)
    if not are_unchosen(config):
        return Rows(bound)
    limits = {name: max(length, row_shapes.USUAL_LIMIT) for name, length in bound.items()}
    if not config.settings.launch.lenient_reading:
        require_room(config, store, {name: max(n, _LONGEST_UNASKED) for name, n in bound.items()})
        limits = {n: max(limits[n], statistics.round_length(longest[n])) for n in limits}
    plain = {name: min(statistics.round_length(n), limits[name]) for name, n in longest.items()}
    plain |= given
    if plain == bound:
        return Rows(bound)
    cost = None if context.resumed_config else context.cost_of(vocabularies, plain)
    if cost is None:
        return Rows(plain, are_fitted=True)
    ranges = {name: (min(n, limits[name]), limits[name]) for name, n in longest.items()}
    ranges |= {name: (length, length) for name, length in given.items()}
    sample = file_data.sample(store)
    chosen = hosts.from_first(row_shapes.choose(sample, plain, ranges, cost, context.platform))
    return Rows(chosen, True, tuple(name for name in chosen if name not in given))


def require_room(config: Config, store: TokenStore | Mixture, most: Mapping[str, int]) -> None:
    """Stops if an example has more tokens than `most`, where the user has chosen no length."""
    longest = row_shapes.longest_of(store.summary["histograms"], most)
    for name in most:
        chosen = config.settings.run.given_lengths.get(name)
        if longest[name] > most[name] and are_unchosen(config) and not chosen:
            flag = f"--{name[:-1]}_sequence_length"
            raise UsageError(
                f"The longest of the {name} has {longest[name]:,} tokens, and a row holds "
                f"{most[name]:,} unless you choose. Give {flag}={row_shapes.USUAL_LIMIT} to cut "
                f"examples to that, or {flag}={statistics.round_length(longest[name])} to cut none."
            )


def _shaped_earlier(config: Config, bound: dict[str, int], resumed: str | None) -> Rows | None:
    """Returns the rows of the run that is resumed, or whose config is used, if they were shaped."""
    saved = saved_config.literals_in(resumed or "")
    if SHAPED in saved:
        return Rows(saved[LENGTHS], True, tuple(saved[SHAPED]))
    shaped = config.settings.run.shaped_lengths
    return Rows(bound, True, shaped) if shaped else None


def _kept(earlier: Rows, given: Mapping[str, int], longest: Mapping[str, int]) -> Rows:
    lengths = earlier.lengths | dict(given)
    # Naming the length that the run has anyway must not change how its rows are packed.
    changed = {n for n in given if lengths[n] != earlier.lengths[n] or lengths[n] < longest[n]}
    shaped = tuple(name for name in earlier.shaped if name not in changed)
    if flags := row_shapes.flags_to_hold(longest, lengths, shaped):
        added = " ".join(f"--{flag}={length}" for flag, length in flags.items())
        raise UsageError(
            f"{row_shapes.cannot_hold(lengths, longest)} Run the command again with {added}."
        )
    return Rows(lengths, True, shaped)
