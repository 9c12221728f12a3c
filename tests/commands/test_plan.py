"""Planning for absent devices, automatic layouts, and what the partitioned programs do."""

import math
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import support
from plans import TINY, needs_libtpu, plan
from support import (
    MICROBATCH,
    ROOT,
    TOY,
    bind,
    losses,
    refuse,
    succeed,
    tiny,
    training_step,
)

from meshrun.commands.plan import planning
from meshrun.errors import UsageError
from meshrun.graph import decoding, inference
from meshrun.graph.lowering import portable, stablehlo
from meshrun.job.spec import ProgramKind, ProgramRequest, Search
from meshrun.layout import specs
from meshrun.layout.mesh import MeshLayout, parse_rules
from meshrun.runtime.devices import tpu_compiler
from meshrun.runtime.xla import costs
from meshrun.runtime.xla.device_mesh import DeviceMesh
from meshrun.runtime.xla.programs import InferenceProgram, TrainStep

NO_DROPOUT = bind("dropout_rate = 0.0")


@pytest.mark.parametrize(
    ("name", "count", "topology"),
    [
        ("v3-8", 8, "v3:2x2"),
        ("v3-32", 32, "v3:4x4"),
        ("v4-8", 4, "v4:2x2x1"),
        ("v4-32", 16, "v4:2x2x4"),
        ("v5p-128", 64, "v5p:4x4x4"),
        ("v5litepod-1", 1, "v5e:1x1"),
        ("v6e-8", 8, "v6e:2x4"),
        ("8xH100", 8, None),
    ],
)
def test_target_names(name, count, topology):
    target = specs.parse_target(name)
    assert (target.count, target.topology) == (count, topology)


def test_unknown_hardware_is_never_guessed():
    assert specs.peak_flops("cpu") is None and specs.peak_flops("TPU v5 lite") == 197e12
    assert not specs.parse_target("4xV100-16GB").has_bfloat16
    for name in ("v3-6", "v9-8", "8xZ100"):
        with pytest.raises(UsageError):
            specs.parse_target(name)


@needs_libtpu
@pytest.mark.parametrize("target", ["v3-8", "v5litepod-4"])
def test_every_program_compiles_for_tpus(target):
    settings = [
        "--batch_size=16",
        *bind(f"{MICROBATCH} = 32", "tpu_mesh_shape.tpu_topology = '8x8'"),
    ]
    facts, messages = plan(
        *TINY, f"--target={target}", f"--vocabulary={support.VOCABULARY}", *settings
    )
    assert facts["compiled"] and facts["fits"] and facts["num_microbatches"] > 1
    assert (
        "takes the place of tpu_topology '8x8'" in messages and "bfloat16 activations" in messages
    )
    assert (
        list(facts["collectives"]) == ["all-reduce"]
        and facts["collectives"]["all-reduce"]["count"] <= 3
    )
    devices = tpu_compiler.devices_of(specs.parse_target(target))
    for program in inference_programs(
        lambda layout: DeviceMesh(layout, devices, True), len(devices)
    ):
        assert costs.bytes_per_device(program.compiled) > 0


def inference_programs(mesh_for, count):
    from meshrun.graph.model import Model
    from meshrun.layout.precision import Precision

    layout = MeshLayout(
        (("batch", count // 2), ("model", 2)),
        parse_rules("batch:batch,d_ff:model,heads:model,vocab:model"),
    )
    sampling = ProgramKind("decode", ("inputs",), decode_length=8, search=Search(1, 1.0, -1, 8))
    model = Model("bitransformer", 184, 184, Precision("bfloat16"), layout)
    with training_step(
        *tiny("unused"), "--steps=1", *bind("Bitransformer.decode.temperature = 1.0")
    ):
        for computation in (
            inference.decoding(model, 8, 8, sampling, None),
            inference.scoring(model, 8, {"inputs": 8, "targets": 8}),
            decoding.encoder(model, 8, 8, "bfloat16"),
            decoding.step(model, 8, 2, {"inputs": 8, "targets": 8}, "bfloat16"),
        ):
            mesh, request = mesh_for(layout), ProgramRequest(ProgramKind("", ()), layout, 8, ())
            yield InferenceProgram(
                portable.inference_program(computation, request, mesh.platform), mesh
            )


def test_every_program_lowers_for_cuda_and_the_saved_step_replays(tmp_path):
    for program in inference_programs(lambda layout: DeviceMesh.without_devices(layout, "gpu"), 4):
        exported = jax.export.deserialize(bytearray(program.portable.module.content))
        assert exported.nr_devices == 4 and {"cuda", "tpu"} <= set(exported.platforms)
    facts, _ = plan(
        *TINY,
        "--target=2xH100",
        "--estimate",
        f"--save_program={tmp_path}/step",
        *bind(f"{MICROBATCH} = 64"),
    )
    assert not facts["compiled"] and facts["devices"] == 2
    hide = (
        "import runpy, sys; sys.modules.update(tensorflow=None, gin=None); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", hide, ROOT / "tools" / "replay.py", tmp_path / "step"],
        env=support.environment(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2"),
        capture_output=True,
        text=True,
    )
    assert "peak unknown" in done.stdout and "cpu:1 ran" in done.stdout, done.stderr[-2000:]


def text_of(step):
    """Without the source locations, which name the callers."""
    module = jax.export.deserialize(bytearray(step.portable.module.content)).mlir_module()
    return re.sub(r"(?m) ?loc\(.*$|^#loc.*\n", "", module).strip()


def test_plan_and_train_build_the_same_program(tmp_path, monkeypatch):
    arguments = [*tiny(tmp_path, devices=2)[1:], "--steps=5", *bind(f"{MICROBATCH} = 64")]
    texts = []
    monkeypatch.setattr(
        planning, "save_program", lambda planned, _: texts.append(text_of(planned.step))
    )
    plan(*arguments, "--save_program=unused")
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))  # So that train builds anew.
    plan(*arguments, "--save_program=unused", *bind("AdafactorOptimizer.clipping_threshold = 2.0"))
    call = TrainStep.__call__
    monkeypatch.setattr(
        TrainStep,
        "__call__",
        lambda step, *a: texts.append(text_of(step)) or call(step, *a),
    )
    succeed("train", *arguments)
    assert texts[0] == texts[2] != texts[1]


def test_11b_on_one_chip_is_refused_with_advice():
    facts, messages = plan(
        f"--gin_file={support.shared('operative_configs/t5.1.0_11B.gin')}", "--target=v5litepod-1"
    )
    assert (
        not facts["fits"] and facts["parameters"] > 11e9 and facts["bytes_per_device"] > 16 * 2**30
    )
    assert "does not fit on 1 x TPU v5e. It would fit on 2 such devices with --lora" in messages
    assert "As it is, it would fit on 8 such devices" in messages


def test_model_parallelism_on_a_tpu():
    target = [*TINY, "--target=v4-16", "--estimate"]
    assert (
        plan(*target, *bind("tpu_mesh_shape.model_parallelism = 2"))[0]["mesh_shape"]
        == "batch:4,model:2"
    )
    assert "Use one of 1, 2, 4, 8" in refuse(
        "plan", *target, *bind("tpu_mesh_shape.model_parallelism = 3")
    )


def flops_share(tmp_path, *bindings):
    wide = bind("d_model = 128", "d_ff = 512", "d_kv = 16", "num_heads = 8", *bindings)
    with training_step(
        *tiny(tmp_path, devices=8), "--steps=1", "--batch_size=64", *wide
    ) as started:
        step = started.step
        return 8 * step.compiled.cost_analysis()[
            "flops"
        ] / step.portable.total_flops, costs.collectives(step.compiled)


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        ("batch:8", 128),
        ("model:8", 0),
        support.thorough("batch:8", 0),
        support.thorough("model:8", 1024),
    ],
)
def test_each_of_eight_devices_does_an_eighth_of_the_work(shape, tokens, tmp_path):
    share, collectives = flops_share(
        tmp_path, f"run.mesh_shape = '{shape}'", f"{MICROBATCH} = {tokens}"
    )
    assert 0.95 <= share <= 1.15
    if shape == "batch:8":  # Gradients are summed once a step.
        assert collectives and not any(collective.in_loop for collective in collectives)


def test_experts_exchange_tokens_and_never_gather_their_weights(tmp_path, monkeypatch):
    def traffic():
        arguments = [
            *TOY,
            "--gin_file=experts.gin",
            f"--model_dir={tmp_path}",
            *support.mesh("batch:4", 4),
            "--steps=1",
        ]
        with training_step(
            *arguments, *bind(f"{MICROBATCH} = 64", "MoE1D.hidden_size = 56")
        ) as started:
            found = costs.collectives(started.step.compiled)
        gathered = [shape for c in found if c.kind == "all-gather" for shape in c.shapes]
        return {c.kind for c in found}, any(math.prod(shape) == 4 * 16 * 56 for shape in gathered)

    kinds, gathers_weights = traffic()
    assert "all-to-all" in kinds and not gathers_weights
    monkeypatch.setattr(
        stablehlo.mlir, "wrap_with_sharding_op", lambda _, value, *rest, **named: value
    )
    assert traffic()[1]  # Without the layout rules on intermediate tensors, it does gather them.


def test_a_memory_limit_makes_a_job_fit_with_the_same_losses(tmp_path):
    heavy = [*NO_DROPOUT, *bind("d_model = 128", "d_ff = 4096"), "--steps=3", "--log_every=1"]
    succeed(*tiny(tmp_path / "free", devices=4), *heavy)
    limit = "--memory_limit=12MB"
    plain = bind("run.mesh_shape = 'batch:4'", f"{MICROBATCH} = 32")
    facts, _ = plan(*tiny(tmp_path / "plain", devices=4)[1:], *heavy, limit, *plain)
    assert not facts["fits"] and "layout left to meshrun" in facts["advice"]
    out = succeed(*tiny(tmp_path / "limited", devices=4), *heavy, limit)
    assert "memory demands" in out and "model parallelism" in out
    np.testing.assert_allclose(losses(tmp_path / "limited"), losses(tmp_path / "free"), rtol=1e-4)
    assert "needs an estimated" in refuse(
        *tiny(tmp_path / "none", devices=4), *heavy, "--memory_limit=1MB"
    )


def test_recomputing_and_sharding_state_keep_the_losses(tiny_run, tmp_path):
    succeed(
        *tiny(tmp_path, devices=2),
        "--steps=4",
        "--log_every=1",
        "--recompute=yes",
        "--shard_state=yes",
    )
    np.testing.assert_allclose(losses(tmp_path), losses(tiny_run), rtol=1e-4)
    whole = support.placement(tiny_run)["devices"][0]["parameter_bytes"]
    assert support.placement(tmp_path)["devices"][0]["parameter_bytes"] < 0.52 * whole


@pytest.mark.parametrize("kind", [ValueError, support.thorough(jax.errors.JaxRuntimeError)])
def test_running_out_of_memory_goes_on_with_smaller_microbatches(kind, tmp_path, monkeypatch):
    call = TrainStep.__call__

    def short_of_memory(step, state, batch, number, seed):
        if step.portable.request.microbatches == 1 and number == 2:
            raise kind("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return call(step, state, batch, number, seed)

    monkeypatch.setattr(TrainStep, "__call__", short_of_memory)
    out = succeed(
        *tiny(tmp_path), "--steps=4", "--log_every=1", *bind("run.save_checkpoints_steps = 2")
    )
    assert (
        "Going on with 4 on 'batch:1,model:1'; the batch is still 8" in out
        and "2 to 4, resuming" in out
    )
    assert [record["step"] for record in support.metrics(tmp_path)] == [1, 2, 3, 4]


def test_a_per_replica_batch_resolves_once(tmp_path):
    per_replica = bind("run.batch_size = ('sequences_per_replica', 8)")
    succeed(*tiny(tmp_path), *per_replica, "--steps=1")
    assert "8 sequences" in succeed(*tiny(tmp_path, devices=2), *per_replica, "--steps=2")
