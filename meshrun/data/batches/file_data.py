"""Training batches from the user's files: seeded, packed, and resumable at any point."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from meshrun.cluster import hosts
from meshrun.data.batches import hold_out, mixture, packing, statistics
from meshrun.data.batches.mixture import Mixture
from meshrun.data.batches.source import Batch
from meshrun.data.batches.token_store import TokenStore
from meshrun.data.examples import Examples
from meshrun.data.objectives import objectives
from meshrun.data.objectives.objective import Objective, Transform
from meshrun.data.readers import SIDES, ReadOptions
from meshrun.data.tokenizers import Vocabularies, Vocabulary
from meshrun.errors import UsageError
from meshrun.io import console
from meshrun.job.spec import TrainFiles
from meshrun.layout import RowCost, RowUse
from meshrun.settings import Settings
from meshrun.upgrades import STRICTLY_READ

# Examples are shuffled and packed within windows of blocks drawn from all over the files.
_WINDOW_TOKENS = 2**19
_MIN_WINDOW_BLOCKS = 16


def training_store(
    files: TrainFiles, vocabularies: Vocabularies, settings: Settings
) -> TokenStore | Mixture:
    """Returns the tokenized training files, split and mixed as the settings say."""
    if settings.launch.recorded_epoch and settings.data.header == "auto":
        # The run did not record whether it took a row for a header, but its examples' count tells.
        for header in ("auto", "no", "yes"):
            with contextlib.suppress(UsageError):
                store = _store(files, vocabularies, settings.updated(header=header))
                if hosts.from_first(store.epoch_id) == settings.launch.recorded_epoch:
                    return store
                store.close()
    return _store(files, vocabularies, settings)


def _store(
    files: TrainFiles, vocabularies: Vocabularies, settings: Settings, rooms: Sequence[int] = ()
) -> TokenStore | Mixture:
    split, is_mixed = hold_out.Split.of(settings), mixture.is_asked_for(settings)
    if is_mixed:
        mixture.weights_of(settings, len(files.sources))  # Its mistakes show before the slow part.
    with contextlib.ExitStack() as on_failure:
        stores, used = [], _used_by(objectives.named(files.objective), vocabularies)
        for source in files.sources:
            stores.append(TokenStore(source, used, ReadOptions.of(settings), split, rooms))
            on_failure.callback(stores[-1].close)
        store = Mixture(stores, settings) if is_mixed else stores[0]
        if split and not store.summary["held_out"]:
            raise UsageError(
                f"--hold_out={split.share} takes none of the "
                f"{console.counted(store.summary['on_all_hosts'], 'example')} of "
                f"{console.listed(files.paths)}; equal inputs stay together. Raise it, use more "
                "examples with different inputs, or use --eval_file."
            )
        on_failure.pop_all()
    return store


def open_for_training(
    files: TrainFiles, lengths: Mapping[str, int], vocabularies: Vocabularies, settings: Settings
) -> "FileData":
    make_examples = _transform(objectives.named(files.objective), lengths, vocabularies, settings)
    store = training_store(files, vocabularies, settings)
    is_strict = not settings.launch.lenient_reading
    if not make_examples and is_strict and _must_cut_fields(store, lengths, settings):
        store.close()
        store = _store(files, vocabularies, settings, [length - 1 for length in lengths.values()])
    run, tight = settings.run, bool(settings.run.shaped_lengths)
    return FileData(store, lengths, run.seed, make_examples, run.epochs, tight, is_strict)


def _used_by(objective: Objective, vocabularies: Vocabularies) -> list[Vocabulary]:
    return [vocabularies.targets] if objective.reads_text else list(vocabularies)


def _transform(
    objective: Objective, lengths: Mapping[str, int], words: Vocabularies, settings: Settings
) -> Transform | None:
    return objective.transform and objective.transform(lengths, words.targets, settings)


def _must_cut_fields(
    store: TokenStore | Mixture, lengths: Mapping[str, int], settings: Settings
) -> bool:
    """Whether packing, which cuts a text's end, would cut more than a template's longest field."""
    templates = map(ReadOptions.of(settings).template, SIDES)
    features = zip(templates, store.summary["histograms"], lengths.values(), strict=True)
    return any(
        template and not template.ends_in_its_only_slot and statistics.percentile(sizes, 100) > most
        for template, sizes, most in features
    )


def open_files(
    paths: Sequence[str],
    objective: Objective,
    lengths: Mapping[str, int],
    vocabularies: Vocabularies,
    settings: Settings,
    epochs: int | None = None,
) -> "FileData":
    """Opens the files whole, with nothing held out or mixed."""
    make_examples = _transform(objective, lengths, vocabularies, settings)
    store = TokenStore(paths, _used_by(objective, vocabularies), ReadOptions.of(settings))
    return FileData(store, lengths, settings.run.seed, make_examples, epochs)


def sample(store: TokenStore | Mixture) -> Examples:
    """Returns examples from all over the files, the same for every seed."""
    return store.window(0, 0, 0, _window_count(store))


def _window_count(store: TokenStore | Mixture) -> int:
    most = max(1, store.block_count // _MIN_WINDOW_BLOCKS)
    return min(math.ceil(store.epoch_tokens / _WINDOW_TOKENS), most)


class FileData:
    def __init__(
        self,
        store: TokenStore | Mixture,
        lengths: Mapping[str, int],
        seed: int,
        transform: Transform | None = None,
        epochs: int | None = None,
        tight_rows: bool = False,
        is_strict: bool = True,
    ) -> None:
        self.lengths = dict(lengths)
        self._tight_rows, self._is_strict = tight_rows, is_strict
        self._last_window: tuple[tuple[int, int], packing.PackedRows] | None = None
        self.features = packing.feature_names(lengths)
        self._store, self._seed, self._transform, self._epochs = store, seed, transform, epochs
        self._windows = _window_count(store)
        # All that decides which row lies at a position.
        self._order_id = (
            f"{store.content_id[:16]} {self.lengths} {seed} {store.epoch_id} {hosts.share().count}"
            f"{' tight' if tight_rows else ''}"
        )
        self._split = store.split.record(store.summary) if store.split else None
        self.stores = store.stores if isinstance(store, Mixture) else (store,)
        self.is_text = transform is not None
        self.histograms: list[Any] = list(store.summary["histograms"])

    def every_row(self) -> Iterator[packing.Features]:
        """Yields the rows of one epoch, a window at a time."""
        for window in range(self._windows):
            packed = self._window(0, window)
            yield packed.features(0, len(packed.rows))

    def row_use(self, cost: RowCost) -> RowUse:
        """Measures how full the rows of the first window are."""
        packed, row = self._window(0, 0), list(self.lengths.values())
        sizes, rows = packed.sizes.astype(np.float64), len(packed.rows)
        useful = cost.flops(sizes[:, 0], sizes[:, -1]).sum()
        return RowUse(
            examples=len(sizes) / rows,
            useful_share=float(useful / (rows * cost.flops(row[0], row[-1]))),
            target_fill=float(sizes[:, -1].sum() / (rows * row[-1])),
        )

    def describe(self) -> dict[str, Any]:
        sample = self._window(0, 0).features(0, 1024)
        summary, noun = self._store.summary, "line" if self.is_text else "example"
        facts = statistics.describe(summary, self.lengths, sample, self.is_text)
        if self._split:
            held, kept = summary["held_out"], summary["on_all_hosts"]
            facts["held_out"] = held
            console.say(
                f"Holding out {console.counted(held, noun)} ({held / (held + kept):.1%}) for "
                f"validation, and training on {kept:,}."
            )
        if isinstance(self._store, Mixture):
            facts["mixture"] = self._store.describe(noun)
        return facts

    def steps_left(self, size: int, position: dict[str, Any] | None = None) -> int:
        """Returns how many batches from `position` on complete the epochs."""
        epoch, window, row = self._start(position)
        windows = range(epoch * self._windows + window, (self._epochs or 0) * self._windows)
        rows = sum(len(self._window(*divmod(number, self._windows)).rows) for number in windows)
        most = max(0, *hosts.gather(rows - row))
        return math.ceil(most * hosts.share().count / size)

    def has_order_of(self, position: Mapping[str, Any]) -> bool:
        """Whether a saved position counts the same rows as this data has."""
        return bool(position.get("order") == self._order_id)

    def close(self) -> None:
        self._store.close()

    def batches(self, size: int, position: dict[str, Any] | None) -> Iterator[Batch]:
        epoch, window, row = self._start(position)
        if position and "epoch" in position:  # A task's position says nothing of these files.
            is_same_content = position.get("order", "").startswith(self._store.content_id[:16])
            hold_out.check_same(position.get("hold_out"), self._split, is_same_content)
        if position and not self.has_order_of(position):
            console.notice("The data or its order has changed, so the current epoch starts over.")
        size //= hosts.share().count
        parts: list[packing.Features] = []
        missing = size
        while self._epochs is None or epoch < self._epochs:
            packed = self._window(epoch, window)
            while row < len(packed.rows):
                stop = min(len(packed.rows), row + missing)
                parts.append(packed.features(row, stop))
                missing, row = missing - (stop - row), stop
                if not missing:
                    yield self._batch(parts, size, (epoch, window, row), row / len(packed.rows))
                    parts, missing = [], size
            (epoch, window), row = divmod(epoch * self._windows + window + 1, self._windows), 0
        if parts:
            yield self._batch(parts, size, (epoch, 0, 0), 0)
        while hosts.share().count > 1:  # Another host's share may be a little longer.
            nothing = {name: rows[:0] for name, rows in self._window(0, 0).features(0, 1).items()}
            yield self._batch([nothing], size, (epoch, 0, 0), 0)

    def _batch(
        self, parts: list[packing.Features], size: int, at: tuple[int, int, int], of_window: float
    ) -> Batch:
        features = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        position = {"order": self._order_id, "epoch": at[0], "window": at[1], "row": at[2]}
        if self._is_strict:
            position[STRICTLY_READ] = True
        if self._split:
            position["hold_out"] = self._split
        epoch = at[0] + (at[1] + of_window) / self._windows
        return Batch(packing.pad_rows(features, size), position, epoch)

    def _start(self, position: dict[str, Any] | None) -> tuple[int, int, int]:
        if position is None:
            return 0, 0, 0
        if self.has_order_of(position):
            return position["epoch"], position["window"], position["row"]
        return position.get("epoch", 0), 0, 0

    def _window(self, epoch: int, window: int) -> packing.PackedRows:
        """Returns a window's rows. The last is kept, since several callers begin with the first."""
        last = self._last_window
        if last is None or last[0] != (epoch, window):
            last = self._last_window = (epoch, window), self._pack(epoch, window)
        return last[1]

    def _pack(self, epoch: int, window: int) -> packing.PackedRows:
        examples = self._store.window(self._seed, epoch, window, self._windows)
        random = np.random.default_rng([self._seed, epoch, window + 1])
        order = random.permutation(len(examples.lengths))
        if self._transform:
            examples = self._transform(examples.documents(order), random)
            order = random.permutation(len(examples.lengths))
        return packing.PackedRows(examples, order, self.lengths, self._tight_rows)
