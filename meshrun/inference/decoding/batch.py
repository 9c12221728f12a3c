"""The host's side of one set of slots: what each holds, and what it has finished."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from meshrun.data.tokenizers.vocabulary import EOS, before_eos
from meshrun.inference.decoding import moves
from meshrun.inference.decoding.queue import Input, Staged
from meshrun.inference.decoding.search import Arrivals, Numbers, Status
from meshrun.inference.decoding.slots import Report, Slots, State
from meshrun.runtime.xla.programs import Tensors


class Beam(NamedTuple):
    ids: list[int]  # With the EOS, if it ended.
    log_probs: list[float] | None = None  # The model's own for each, if they were kept.


@dataclasses.dataclass
class Begun:
    """An input whose prediction is under way."""

    one: Input
    written: int = 0
    entries: int = 0  # That it needs, where they are reused.

    @property
    def room(self) -> int:
        return self.one.room_after(self.written)


class Paused(NamedTuple):
    begun: Begun
    state: State  # Of its one slot.


class ContinuousBatch:
    def __init__(self, slots: Slots) -> None:
        self.slots = slots
        self.running: dict[int, Begun] = {}  # By slot.
        self._state = slots.empty()

    @property
    def free(self) -> list[int]:
        return [slot for slot in range(self.slots.count) if slot not in self.running]

    def admit(self, staged: Sequence[Staged], encoded: Tensors) -> None:
        arrivals = self.slots.no_arrivals()._asdict()
        for slot, (one, start) in zip(self.free, staged, strict=False):
            self.running[slot] = Begun(one)
            tokens = [*one.first_tokens, *one.forced]
            arrivals["is_new"][slot] = True
            arrivals["start"][slot] = start
            arrivals["input_length"][slot] = len(one.ids)
            arrivals["position"][slot] = len(one.first_tokens) - 1
            arrivals["first"][slot] = len(tokens) - 1
            arrivals["limit"][slot] = one.limit
            arrivals["expected"][slot] = one.expected
            arrivals["key"][slot] = one.key
            arrivals["tokens"][slot, : len(tokens)] = tokens
        is_prompt = staged[0].one.is_prompt
        self._state = self.slots.admit(self._state, encoded, Arrivals(**arrivals), is_prompt)

    def advance(self, weights: Tensors, numbers: Numbers) -> Report:
        """Decodes the next tokens. It touches nothing shared, so any thread may call it."""
        self._state, report = self.slots.advance(weights, self._state, numbers)
        done: Report = jax.block_until_ready(report)
        return done

    def collect(self, on_devices: Report) -> Iterator[tuple[Input, Status, list[Beam]]]:
        """Notes each slot's progress. Frees those that are done, and yields their beams."""
        report = jax.device_get(on_devices)
        statuses, positions = report.status.tolist(), report.position.tolist()
        for slot, begun in list(self.running.items()):
            own = slice(len(begun.one.first_tokens), positions[slot] + 1)
            begun.written = own.stop - own.start
            begun.entries = int(report.entries_needed[slot]) * self.slots.method.reuses_entries
            if statuses[slot] not in (Status.RUNNING, Status.OUT_OF_ROOM):
                found = (slot, slice(report.beam_count[slot]), own)
                beams = map(self._beam, report.beams[found], report.log_probs[found])
                yield self.running.pop(slot).one, Status(statuses[slot]), list(beams)

    def _beam(self, row: jax.Array, log_probs: jax.Array) -> Beam:
        ids = before_eos(row.tolist()) + ([EOS] if EOS in row else [])
        are_kept = self.slots.method.keeps_log_probs
        return Beam(ids, log_probs[: len(ids)].tolist() if are_kept else None)

    def pause(self, slot: int) -> Paused:
        """Frees a slot, and returns all that is needed to go on in another."""
        return Paused(self.running.pop(slot), moves.copy_out(self.slots, self._state, slot))

    def resume(self, paused: Paused) -> None:
        slot = self.free[0]
        self.running[slot] = paused.begun
        self._state = moves.copy_in(self.slots, self._state, paused.state, slot)

    def move_to(self, slots: Slots) -> None:
        """Goes on in slots of another number or size, which must hold all that is running."""
        if slots is not self.slots:
            self._state = moves.resize(slots, self._state, list(self.running))
            self.slots, self.running = slots, dict(enumerate(self.running.values()))
