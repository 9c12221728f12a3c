"""The few shapes at which the loop's two programs are built."""

import dataclasses

from meshrun.job.spec import PACKED_INPUTS, Job, ProgramKind, ProgramRequest
from meshrun.layout import batching

# A step reads its whole caches, and most texts are short. Longer ones get larger caches.
SMALLEST_CACHE = 64
WIDE_BEAMS = 8  # Every prepared job can search with up to this many beams.
_SHORTEST_ROW = 128  # Of the encoder. Shorter rows pack badly.
# A CPU's products are at full speed with this many rows, and more would only take memory.
_ENCODED_ON_A_CPU = 512


@dataclasses.dataclass(frozen=True, order=True)
class Shape:
    inputs: int
    outputs: int
    slots: int
    beams: int
    entries: int = 0  # Of a slot's own cache. By default, one for each beam at each position.

    def __post_init__(self) -> None:
        object.__setattr__(self, "entries", self.entries or self.outputs * self.beams)

    @classmethod
    def of(cls, request: ProgramRequest) -> "Shape":
        lengths = dict(request.lengths)
        return cls(
            lengths["inputs"],
            lengths["targets"],
            request.rows,
            request.kind.beams,
            lengths.get("entries", 0),
        )

    def holds(self, other: "Shape") -> bool:
        return all(size >= vars(other)[name] for name, size in vars(self).items())

    def step(self, job: Job) -> ProgramRequest:
        fewer = [("entries", self.entries)] if self.entries < self.outputs * self.beams else []
        lengths = (("inputs", self.inputs), ("targets", self.outputs), *fewer)
        return job.request(step_kind(self.beams), self.slots, lengths)

    def encoder(self, job: Job, rows: int | None = None) -> ProgramRequest:
        """Returns the encoder's request. By default its rows hold about half a batch of inputs."""
        # A language model's input follows a start token.
        length = max(0 if rows else _SHORTEST_ROW, self.inputs + job.model.is_language_model)
        tokens = job.plan.microbatch_size * min(self.inputs, _SHORTEST_ROW) // 2
        if job.target.platform == "cpu":
            tokens = min(tokens, _ENCODED_ON_A_CPU)
        rows = rows or batching.round_up(max(1, tokens // length), job.plan.mesh.replicas)
        lengths = tuple((name, length) for name in PACKED_INPUTS)
        return job.request(ProgramKind("encode", PACKED_INPUTS), rows, lengths)


def step_kind(beams: int) -> ProgramKind:
    return ProgramKind("step", ("inputs", "targets"), beams=beams)


def in_job(job: Job) -> list[Shape]:
    """Returns the shapes of the steps that `meshrun prepare` stored."""
    return [Shape.of(one.request) for one in job.programs if one.request.kind.name == "step"]


def most_slots(job: Job, input_room: int) -> int:
    return batching.rows_at(input_room, job.plan.microbatch_size, job.plan.mesh.replicas, 1)


def room(length: int, limit: int) -> int:
    """Returns the size of a cache for `length` positions: one of a few, or the limit."""
    between = SMALLEST_CACHE * 3 // 2  # Most sentences that outgrow the smallest end here.
    if SMALLEST_CACHE < length <= between:
        return min(limit, between)
    return min(limit, 1 << (max(length, SMALLEST_CACHE) - 1).bit_length())
