"""Which forms of the model's arithmetic a program uses. Their results differ by rounding."""

import dataclasses

from meshrun.layout.tensors import Footprint

FUSED_HEAD_SIZES = (16, 32, 64, 128)
FUSED_DTYPES = ("bfloat16", "float32")
# In inference, shorter rows take little memory, and would wait for the kernels' check in vain.
SHORTEST_FUSED_ROW = 256
_SPARSE_TARGETS = 0.7  # The loss skips whole quarters of its tokens.
_FLOPS_WORTH_SKIPPING = 1e8  # In a row.


@dataclasses.dataclass(frozen=True)
class Forms:
    rewrites: bool = False  # Of attention, the loss, norms, GELU and Adafactor.
    fused_attention: bool = False  # In the layers that the kernels cover.
    skips_padded_logits: bool = False

    @property
    def unfused(self) -> "Forms":
        return dataclasses.replace(self, fused_attention=False)


MESH_TFS_OWN = Forms()


@dataclasses.dataclass(frozen=True, order=True)
class AttentionShape:
    """All that decides which kernels an attention layer gets."""

    length: int
    memory: int
    head_size: int
    dtype: str
    causal: bool
    has_bias: bool
    has_dropout: bool


def choose_forms(attention: str, rewrites: bool, platform: str, has_bfloat16: bool) -> Forms:
    """Returns the forms for a platform. A CPU runs the kernels only if asked, and slowly."""
    if not rewrites or attention == "plain":
        return Forms(rewrites)
    is_ampere_or_later = platform == "gpu" and has_bfloat16
    return Forms(True, is_ampere_or_later or (attention == "fused" and platform == "cpu"))


def pays_to_skip_padding(footprint: Footprint, target_fill: float) -> bool:
    """Returns whether the loss should gather the real targets first, which slows full rows."""
    logits = footprint.sliced_logits
    if logits is None or target_fill > _SPARSE_TARGETS:
        return False
    return 6 * logits.size * footprint.d_model * (1 - target_fill) >= _FLOPS_WORTH_SKIPPING
