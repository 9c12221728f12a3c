"""One call of `Model.predict` or `Model.generate`: its keywords, and its results as they come."""

import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import TYPE_CHECKING, Any

from meshrun.api import arguments
from meshrun.cli.parser import unknown_keyword
from meshrun.errors import UsageError
from meshrun.inference.decoding import search_rules
from meshrun.inference.progress import Progress
from meshrun.inference.results import Wanted
from meshrun.settings import Section
from meshrun.settings.sections import FIELDS, names_in

if TYPE_CHECKING:  # It imports jax, which must not load before its logs are silenced.
    from meshrun.inference.text_model import TextModel

Setting = float | str | Iterable[str] | None
_OF_CANDIDATES = ("n_best", "num_samples", "mbr")


@dataclasses.dataclass(frozen=True)
class Asked:
    """A call's keywords, checked."""

    names: list[str]  # Of those that concern the search.
    search: dict[str, Any]
    wanted: Wanted
    seed: int | None
    prefixes: Iterable[str] | None  # One for each input.
    shows_progress: bool


def parse(
    function: str, keywords: Mapping[str, Any], others: Sequence[str], log_probs: bool = False
) -> Asked:
    """Checks the keywords by their flags' rules. `others` are those that the function has too."""
    known = [*names_in(Section.DECODING), *_OF_CANDIDATES, "seed", "progress"]
    for name in keywords.keys() - known:
        raise unknown_keyword(function, name, [*known, *others])
    given = {name: value for name, value in keywords.items() if value is not None}
    shows_progress = bool(given.pop("progress", True))
    names = [name for name in given if name != "seed"]
    prefixes: Iterable[str] | None = None
    if not isinstance(given.get("forced_prefix", ""), str):
        listed = given.pop("forced_prefix")
        prefixes = arguments.each_text("forced_prefix", listed)
        prefixes = list(prefixes) if isinstance(listed, Sized) else prefixes
    values = {name: _value(function, name, value) for name, value in given.items()}
    counts = {name: values.pop(name) for name in _OF_CANDIDATES if name in values}
    wanted, seed = Wanted(**counts, log_probs=log_probs), values.pop("seed", None)
    if wanted.count > 1 and not (log_probs or wanted.mbr):
        raise UsageError(
            f"{function} returns one text for each input. For candidates, call generate; to choose "
            "among them, add mbr=True."
        )
    return Asked(names, values, wanted, seed, prefixes, shows_progress)


def _value(function: str, name: str, value: Any) -> Any:
    field = FIELDS[name]
    if field.type is tuple:
        if isinstance(value, str | Set):
            value = [value] if isinstance(value, str) else sorted(value, key=str)
        return field.validate(arguments.texts(name, value), function)
    if isinstance(value, list | tuple):
        raise UsageError(f"{function} takes one value as {name}, not {value!r}.")
    # As text, so that NumPy's numbers count.
    return field.from_flag(value if field.type is bool else str(value), function)


class Call:
    def __init__(self, model: "TextModel", texts: Iterable[str], asked: Asked) -> None:
        search = search_rules.overridden(model.search, asked.search, asked.wanted.n_best)
        search_rules.check_wanted(asked.wanted, search)
        self._model, self._asked = model.searching(search, asked.seed), asked
        self._count = len(texts) if isinstance(texts, Sized) else None
        prefixes = asked.prefixes
        if isinstance(prefixes, Sized) and self._count not in (None, len(prefixes)):
            raise _unequal_lengths()
        self._pairs = _with_prefixes(texts, prefixes, search.forced_prefix)

    def results(self, is_streamed: bool) -> Generator[Any, None, None]:
        """Yields each input's text or, if log-probabilities are wanted, its `Generation`.

        It yields only between windows, when the devices are free for the caller's other calls.
        """
        from meshrun.inference import generation

        model, wanted = self._model, self._asked.wanted
        total = self._count and self._count * wanted.num_samples
        with Progress("prediction", total, self._asked.shows_progress) as progress:
            for window in model.runner.windows(self._pairs, wanted.count, grow=is_streamed):
                texts, prefixes = map(list, zip(*window, strict=True))
                groups = list(generation.candidates(model, texts, wanted, progress.add, prefixes))
                if wanted.log_probs:
                    yield from generation.in_full(model, texts, groups)
                else:
                    yield from (found[0].text for found in groups)
        model.report_counts()


def _with_prefixes(
    texts: Iterable[str], prefixes: Iterable[str] | None, shared: str
) -> Iterator[tuple[str, str]]:
    if prefixes is None:
        yield from zip(texts, itertools.repeat(shared))
        return
    for text, prefix in itertools.zip_longest(texts, prefixes):
        if text is None or prefix is None:
            raise _unequal_lengths()
        yield text, prefix


def _unequal_lengths() -> UsageError:
    return UsageError("forced_prefix must be one string, or have as many as there are inputs.")
