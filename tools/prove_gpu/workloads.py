"""The models and sizes that the parts use: the real ones, and the tiny ones of a rehearsal."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Model:
    """A T5's sizes, by the names that t5's gin files and Transformers' config share."""

    d_model: int
    d_ff: int
    num_heads: int
    d_kv: int
    num_layers: int


@dataclasses.dataclass(frozen=True)
class Layer:
    """An attention layer. Self-attention has T5's relative bias, and cross-attention has none."""

    kind: str  # "encoder", "decoder" or "cross".
    length: int
    memory: int
    head_size: int = 64
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.kind} {self.length} x {self.memory}, heads of {self.head_size}, {self.dtype}"


def layers(inputs: int, targets: int) -> tuple[Layer, ...]:
    """The three attention layers of a T5 whose rows have these lengths."""
    return (
        Layer("encoder", inputs, inputs),
        Layer("decoder", targets, targets),
        Layer("cross", targets, inputs),
    )


@dataclasses.dataclass(frozen=True)
class Workload:
    # Pre-training
    base: Model
    batch_size: int
    input_length: int
    steps: int
    save_every: int
    plain_steps: int
    transformers_steps: int
    # Training on pairs, and decoding
    small: Model
    data_sets: tuple[str, ...]
    pair_flags: tuple[str, ...]
    copy_steps: int  # Of teaching the decoded model to repeat its input.
    searches: dict[str, int]  # Each has a job, with this many beams.
    sentences: int
    passes: int
    # The kernels
    checked: tuple[Layer, ...]
    tuned: tuple[Layer, ...]
    tuning_tokens: int  # In the batch that a layer is timed on.
    blocks: tuple[int, ...]
    warps: tuple[int, ...]
    stages: tuple[int, ...]


FULL = Workload(
    base=Model(768, 2048, 12, 64, 12),
    batch_size=128,
    input_length=512,
    steps=180,
    save_every=60,
    plain_steps=40,
    transformers_steps=10,
    small=Model(512, 2048, 8, 64, 6),
    data_sets=("SST-2", "MRPC"),
    pair_flags=("--steps=400",),
    copy_steps=500,
    searches={"greedy": 1, "beams": 4},
    sentences=256,
    passes=4,
    checked=(
        *layers(512, 114),
        *layers(144, 8),  # Shorter than the smallest block.
        *layers(256, 16),
        *layers(75, 3),
        # The other rows of `tilings.for_heads`, and the other head sizes.
        Layer("encoder", 200, 200, 128),
        Layer("encoder", 200, 200, 128, "float32"),
        Layer("decoder", 37, 37, 64, "float32"),
        Layer("decoder", 37, 37, 32),
        Layer("decoder", 37, 37, 16),
    ),
    tuned=(Layer("encoder", 512, 512), Layer("encoder", 144, 144), Layer("cross", 8, 144)),
    tuning_tokens=32768,
    blocks=(16, 32, 64, 128),
    warps=(4, 8),
    stages=(1, 2, 3),
)
_TINY = Model(32, 64, 2, 16, 1)
REHEARSAL = Workload(
    base=_TINY,
    batch_size=2,
    input_length=40,
    steps=12,
    save_every=2,
    plain_steps=4,
    transformers_steps=1,
    small=_TINY,
    data_sets=("SST-2",),
    pair_flags=("--steps=3", "--log_every=1", "--attention=fused"),
    copy_steps=2,
    searches={"beams": 4},
    sentences=4,
    passes=2,
    checked=(Layer("decoder", 8, 8), Layer("cross", 3, 75)),
    tuned=(Layer("encoder", 20, 20, 16),),
    tuning_tokens=40,
    blocks=(32,),
    warps=(4,),
    stages=(2,),
)
