"""Mesh, batch and precision arithmetic. No TensorFlow."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshrun.errors import UsageError
from meshrun.layout import batching
from meshrun.layout.mesh import MeshLayout, meshes_over, parse_rules, parse_shape
from meshrun.layout.plan import PlanRequest, make_plan
from meshrun.layout.precision import choose_dtype
from meshrun.layout.tensors import Footprint, TensorSpec

RULES = parse_rules("batch:batch,d_ff:model,heads:model,vocab:model,experts:batch")
WEIGHT = TensorSpec((("d_model", 512), ("d_ff", 2048)), "float32")
SCORES = TensorSpec((("heads", 6), ("length", 128), ("memory_length", 128)), "float32")
RESULT = TensorSpec((("length", 128), ("d_model", 512)), "float32")
LAYERS = tuple((f"layer_{n}", tensor) for n in range(12) for tensor in (SCORES, RESULT))
MODEL = Footprint(frozenset({WEIGHT.dims, SCORES.dims}), (WEIGHT,), (WEIGHT,), LAYERS)


def plan(devices, batch, shape=None, **more):
    request = PlanRequest(devices, RULES, shape and parse_shape(shape), batch, 128, **more)
    return make_plan(request, MODEL)


def test_an_unbound_mesh_is_data_parallel_where_the_batch_allows():
    assert str(plan(4, ("sequences_per_batch", 16)).mesh) == "batch:4,model:1"
    assert str(plan(4, ("sequences_per_batch", 2)).mesh) == "batch:2,model:2"


def test_each_measure_is_taken_only_when_memory_demands_it():
    def measures(budget, **more):
        chosen = plan(4, ("sequences_per_batch", 16), memory_budget=budget, **more)
        split = chosen.mesh.parts("d_ff")
        return (
            chosen.microbatches > 1,
            split > 1,
            chosen.recompute,
            chosen.mesh.shard_state,
            chosen.fits,
        )

    firsts = {}
    for budget in range(80 * 2**20, 0, -(2**18)):
        for measure, is_taken in enumerate(measures(budget)[:4]):
            if is_taken:
                firsts.setdefault(measure, budget)
    assert list(firsts) == [0, 1, 2, 3] and len(set(firsts.values())) == 4
    assert not measures(2**20)[4]
    assert not measures(firsts[1], max_model_parallelism=1)[1]  # As for GPUs on different hosts.


def test_a_refusal_names_the_dimension_and_the_meshes_that_work():
    with pytest.raises(UsageError) as refusal:
        plan(4, ("sequences_per_batch", 16), "model:4")
    assert "heads (size 6) does not divide over model:4" in str(refusal.value)
    assert "'batch:4,model:1' or 'batch:2,model:2'." in str(refusal.value)
    with pytest.raises(UsageError, match=r"batch \(size 7\).*On 2 devices.*'batch:1,model:2'"):
        plan(4, ("sequences_per_batch", 7))


def test_two_dimensions_of_a_tensor_cannot_share_an_axis():
    mesh = MeshLayout((("model", 2),), parse_rules("d_model:model,d_ff:model"))
    assert "d_model and d_ff of one tensor" in mesh.unsupported_reason([WEIGHT.dims])


@pytest.mark.parametrize("text", ["batch", "batch:0", "batch:-1", "batch:2,batch:2", "2x2"])
def test_bad_mesh_shapes(text):
    with pytest.raises(UsageError, match="mesh_shape"):
        parse_shape(text)


def test_batch_methods():
    assert batching.global_batch(("tokens_per_batch", 1024), 128, 4) == 8
    assert batching.global_batch(("tokens_per_replica", 1024), 128, 4) == 32
    assert batching.global_batch(("sequences_per_replica", 3), 128, 4) == 12
    assert batching.global_batch(("tokens_per_batch", 1000), 128, 4, exact=False) == 7
    with pytest.raises(UsageError, match="Use 1024 tokens"):
        batching.global_batch(("tokens_per_batch", 1000), 128, 4)


@given(st.integers(1, 512), st.integers(1, 1024), st.integers(1, 100_000))
def test_microbatches_are_the_fewest_equal_ones_within_the_limit(rows, length, tokens):
    count = batching.microbatch_count(rows, length, tokens)
    allowed = [n for n in range(1, rows + 1) if rows % n == 0 and rows // n * length <= tokens]
    assert count == min(allowed, default=rows)


@given(st.integers(1, 64), st.integers(1, 16), st.integers(2**23, 2**26))
def test_a_plan_keeps_the_batch_and_covers_every_device(devices, per_replica, budget):
    chosen = plan(devices, ("sequences_per_replica", per_replica), memory_budget=budget)
    assert chosen.mesh.size == devices and chosen.mesh.unsupported_reason(MODEL.shapes) is None
    assert (
        chosen.microbatch_size * chosen.microbatches == chosen.batch_size == devices * per_replica
    )
    assert chosen.microbatch_size % chosen.mesh.replicas == 0


@given(st.integers(1, 512))
def test_candidate_meshes_are_distinct_and_complete(devices):
    splits = [mesh.parts("d_ff") for mesh in meshes_over(devices, RULES)]
    assert splits == [n for n in range(1, devices + 1) if devices % n == 0]


@pytest.mark.parametrize(
    ("asked", "is_from_command", "has_bfloat16", "chosen"),
    [
        ("bfloat16", False, True, "bfloat16"),
        ("bfloat16", False, False, "float32"),
        ("bfloat16", True, False, "bfloat16"),
        ("float32", False, True, "float32"),
        (None, False, False, "float32"),
    ],
)
def test_precision(asked, is_from_command, has_bfloat16, chosen):
    assert choose_dtype(asked, is_from_command, has_bfloat16) == chosen
