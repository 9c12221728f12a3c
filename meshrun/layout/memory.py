"""An estimate of the memory that one device needs."""

import collections

from meshrun.layout.forms import MESH_TFS_OWN, Forms
from meshrun.layout.mesh import MeshLayout
from meshrun.layout.tensors import TEACHER, Footprint, TensorSpec

HEADROOM = 0.9  # The share of a device's memory that an estimate may take, for its error.
# Bytes kept for each byte that a matrix product puts out. A TPU recomputes the elementwise
# ops between products inside the products; the others store more of their results.
_KEPT = {"tpu": 1.0, "gpu": 1.3, "cpu": 1.3}
_WORKING_LAYERS = 2  # A layer's own activations and their gradients, while it is differentiated.
_SLICE_PER_TABLE = 3  # The logits of a slice are at most so many times the table that makes them.


def loss_slices(tokens: int, d_model: int) -> int:
    """Returns the slices to compute the loss in. Each rewrites the table's gradient: keep few."""
    return -(-tokens // (_SLICE_PER_TABLE * d_model))


def parts(
    footprint: Footprint,
    mesh: MeshLayout,
    rows: int,
    microbatches: int,
    recompute: bool,
    platform: str,
    forms: Forms = MESH_TFS_OWN,
) -> dict[str, int]:
    """Returns a device's bytes by use. `rows` is the sequences in one replica's microbatch."""
    layers: dict[str, list[int]] = collections.defaultdict(list)
    unfused = () if forms.fused_attention else footprint.fusable
    for layer, tensor in (*unfused, *footprint.activations):
        layers[layer].append(mesh.shard_bytes(tensor, is_state=False))
    outside = sum(layers.pop("", []))
    largest = max(map(sum, layers.values()), default=0)
    # Recomputation keeps what each layer hands to the next. A KV cache is about as large.
    keeps_all = footprint.gradients and not recompute
    trained = (sizes for layer, sizes in layers.items() if not layer.startswith(TEACHER))
    kept = sum(sum(sizes) if keeps_all else sizes[-1] for sizes in trained)
    in_float32 = [TensorSpec(tensor.dims, "float32") for _, tensor in unfused]
    scores = max((mesh.shard_bytes(tensor, is_state=False) for tensor in in_float32), default=0)
    # The scores count twice, for their gradient.
    in_a_layer = rows * (_KEPT[platform] * _WORKING_LAYERS * largest + 2 * scores)
    working = max(in_a_layer, _sliced_loss_bytes(footprint, mesh, rows))
    activations = rows * (_KEPT[platform] * kept + outside) + working
    gradients = sum(map(mesh.shard_bytes, footprint.gradients))
    if microbatches > 1:  # Beside the sums, the loop holds bfloat16 weights or fresh gradients.
        gradients += gradients // 2
    elif platform != "cpu":  # With nothing to sum, they stay as narrow as the activations.
        narrowest = min((tensor.item_bytes for _, tensor in footprint.activations), default=4)
        gradients = gradients * narrowest // 4
    return {
        "state": sum(map(mesh.shard_bytes, footprint.state)),
        "gradients": gradients,
        "activations": int(activations),
    }


def _sliced_loss_bytes(footprint: Footprint, mesh: MeshLayout, rows: int) -> int:
    """Returns the bytes of a slice's logits, their gradient, and the table's float32 gradient."""
    if (logits := footprint.sliced_logits) is None:
        return 0
    sizes = dict(logits.dims)
    d_model = footprint.d_model
    tokens = rows * sizes["length"]
    copies = 2 + footprint.has_teacher
    per_id = copies * logits.item_bytes * tokens // loss_slices(tokens, d_model) + 4 * d_model
    return per_id * sizes["vocab"] // mesh.parts("vocab")
