"""Decodes token ids with meshrun's own loop, and hands the results on in the inputs' order."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshrun.inference.decoding import samples
from meshrun.inference.decoding.bans import Bans
from meshrun.inference.decoding.batch import Beam
from meshrun.inference.decoding.queue import Input
from meshrun.inference.decoding.schedule import Finished, Schedule
from meshrun.inference.decoding.search import Method, Numbers
from meshrun.inference.decoding.shape_choice import ShapeChooser
from meshrun.inference.results import Wanted
from meshrun.inference.runner import Runner
from meshrun.job import Search


class Prompt(NamedTuple):
    """What one prediction is decoded from."""

    ids: Sequence[int]
    forced: Sequence[int] = ()  # The tokens that it starts with.
    sample: int = 0  # Which of this input's samples it is.


@dataclasses.dataclass(frozen=True)
class Decoder:
    runner: Runner
    search: Search
    input_limit: int
    seed: int
    wanted: Wanted
    bans: Bans | None

    def decode(self, prompts: Sequence[Prompt], on_end: Callable[[], None]) -> Iterator[list[Beam]]:
        """Yields each prompt's beams. `on_end` is called as each ends, which is out of order."""
        ready: dict[int, list[Beam]] = {}
        due = 0
        for one, beams in self._as_they_end(list(map(self._input, range(len(prompts)), prompts))):
            on_end()
            ready[one.number] = beams[: self.wanted.n_best]
            while due in ready:
                yield ready.pop(due)
                due += 1

    def _input(self, number: int, prompt: Prompt) -> Input:
        search, has_encoder = self.search, self.runner.job.model.has_encoder
        limit = search.max_length - len(prompt.forced)
        # The original's limit for a batch of one.
        grown = max(len(prompt.ids) * search.length_multiplier, search.min_length)
        expected = max(1, min(limit, int(grown + search.length_constant)))
        if search.is_limited_by_input:
            limit = expected = expected if has_encoder else limit
        key = samples.key(self.seed, prompt.sample, prompt.ids)
        return Input(number, prompt.ids, not has_encoder, prompt.forced, limit, expected, key)

    def _as_they_end(self, inputs: list[Input]) -> Iterator[Finished]:
        """Decodes the inputs. If memory runs out, the unfinished start again in fewer slots."""
        runner, waiting = self.runner, {one.number: one for one in inputs}
        chooser = ShapeChooser(runner, self.search, self.input_limit, len(inputs))
        method = Method.of(self.search, self.wanted.log_probs, self.bans)
        method = method._replace(reuses_entries=chooser.reuses_entries)
        numbers = Numbers.of(self.search, self.wanted.n_best, self.bans)
        while waiting:
            with runner.shrinking_if_out_of_memory(chooser.slots_for(len(waiting))):
                left = list(waiting.values())
                for one, beams in Schedule(runner, chooser, method, numbers, left).run():
                    del waiting[one.number]
                    yield one, beams
