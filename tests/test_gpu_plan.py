"""Plans for GPUs that are not here: their memory, and what XLA's real GPU compiler makes."""

import dataclasses
import json
import os
import subprocess
import sys

import gpu_compiler_path
import numpy as np
import pytest
import support
from support import MICROBATCH, ROOT, bind, run, succeed, tiny, training_step
from test_plan import TINY, plan
from test_step import SGD, one_step

from meshrun.devices import gpu_options, selection, specs
from meshrun.errors import UsageError
from meshrun.layout import plan as layout
from meshrun.layout.mesh import parse_rules
from meshrun.layout.tensors import Footprint, TensorSpec
from meshrun.xla import hlo, roofline
from meshrun.xla.programs import TrainStep

SHARE = gpu_options.SHARE_VARIABLE
needs_compiler = pytest.mark.skipif(
    not gpu_compiler_path.FOLDER.exists(), reason="tools/setup dev installs the GPU compiler"
)


def with_compiler(*arguments):
    variables = gpu_compiler_path.environment(support.environment(XLA_FLAGS=""))
    done = subprocess.run(
        [sys.executable, *arguments], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@needs_compiler
def test_eight_h100s_gather_nothing_and_reduce_each_gradient_once():
    sizes = ["--batch_size=32", "--input_sequence_length=256", "--vocabulary=bytes"]
    model = bind("d_kv = 64", "d_model = 128", "dropout_rate = 0.0", f"{MICROBATCH} = 512")
    flags = [*TINY, *sizes, "--extra_ids=300", *model, "--target=8xH100", "--json"]
    done = with_compiler("-m", "meshrun", "plan", *flags)
    facts = json.loads(done.stdout)
    assert facts["compiled"] and facts["attention"] == "fused" and facts["num_microbatches"] == 2
    assert list(facts["collectives"]) == ["all-reduce"]
    assert facts["collectives"]["all-reduce"]["bytes"] == pytest.approx(
        4 * facts["parameters"], rel=1e-3
    )
    assert facts["traffic_bytes"] > sum(kernel["traffic_bytes"] for kernel in facts["kernels"]) > 0
    assert 0 < facts["estimated_utilization"] < 1
    assert "an estimate from the compiled kernels" in done.stderr and "cudart" not in done.stderr


@needs_compiler
def test_the_kernels_compile_for_the_gpu_with_the_least_shared_memory():
    done = with_compiler(ROOT / "tools" / "prove_gpu", "compile", "L4", "--quick")
    rows = [line.split(": compiles.") for line in done.stdout.splitlines()]
    assert [layer for layer, _ in rows] == [
        "encoder 4096 x 4096, heads of 64, bfloat16",
        "encoder 4096 x 4096, heads of 128, bfloat16",
        "encoder 4096 x 4096, heads of 128, float32",
        "decoder 3 x 3, heads of 64, bfloat16",
        "cross 3 x 75, heads of 64, bfloat16",
    ]
    # Twice the length takes about twice the memory, where scores would take four times.
    assert all(float(growth.split()[-1]) < 2.3 for _, growth in rows[:3])


def test_the_step_for_several_gpus_gives_the_cpus_result(tmp_path):
    """Its last microbatch is outside the loop. Without kernels, its module runs on a CPU too."""
    flags = bind(f"{MICROBATCH} = 64", *SGD)
    with training_step(*tiny(tmp_path, devices=2), "--steps=1", *flags) as started:
        expected, job = one_step(started)[0], started.job
        for_gpus = dataclasses.replace(job, target=specs.parse_target("2xH100"))
        portable = started.placed.builder.program(for_gpus, job.train_request())
        started.step = TrainStep(portable, started.step.mesh)
        assert started.step.lowered.as_text().count("call @gradients") == 2
        found = one_step(started)[0]
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-6, err_msg=name)


PROGRAM = """
%body (p: (bf16[4096,4096])) -> (bf16[4096,4096]) {
  %x = bf16[4096,4096]{1,0} parameter(0)
  %y = (bf16[4096,4096]{1,0}, s8[999]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm", \
backend_config={"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["0"]}
  ROOT %t = (bf16[4096,4096]{1,0}) tuple(%x)
}

ENTRY %main (a: f32[1000000]) -> f32[] {
  %a = f32[1000000]{0} parameter(0)
  %w = (bf16[4096,4096]{1,0}) while(%a), condition=%c, body=%body, \
backend_config={"known_trip_count":{"n":"3"}}
  %k = bf16[8]{0} custom-call(%a), backend_config={name = "attend", \
serialized_metadata = "{\\22flops\\22: \\22989000000000\\22}"}
  ROOT %sum.7 = (f32[], pred[10]{0}) fusion(%a, %a), kind=kInput, calls=%fused
}
"""


def test_traffic_and_time_are_added_up_over_kernels_and_loops():
    found = roofline.kernels(PROGRAM, specs.GPUS["H100"])
    assert [(k.name, k.calls, k.traffic_bytes) for k in found] == [
        ("attend", 1, 4_000_016),
        ("product over 4096", 3, 3 * 3 * 2 * 4096**2),
        ("sum", 1, 8_000_014),
    ]
    seconds = [2e-3 / 0.25, 2 * 4096**3 / (0.71 * 989e12), 8_000_014 / (0.9 * 3352e9)]
    for kernel, each in zip(found, seconds, strict=True):
        assert kernel.estimated_seconds == pytest.approx(kernel.calls * (each + 2e-6))
    assert [op.in_loop for op in hlo.executed(PROGRAM)] == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    ("name", "kind", "gibibytes"),
    [
        ("8xA100", "A100-40GB", 40),
        ("a100-80gb", "A100-80GB", 80),
        ("4xV100-32GB", "V100-32GB", 32),
        ("H100-80GB", "H100", 79.6),
        ("A10G", "A10G", 22.5),
        ("2xL40S", "L40S", 45),
        ("RTX 4090", "RTX4090", 24),
    ],
)
def test_cards_are_named_with_their_memory(name, kind, gibibytes):
    target = specs.parse_target(name)
    assert (target.kind, round(target.card_memory / 2**30, 1)) == (kind, gibibytes)
    assert specs.chip_of(kind).gpu and specs.chip_of("NVIDIA A100-SXM4-80GB").memory == 80 * 2**30


def test_an_unknown_card_is_pointed_to_the_memory_limit():
    with pytest.raises(UsageError, match="--memory_limit"):
        specs.parse_target("RTX3060")


def test_the_figures_explain_the_verdict(monkeypatch):
    monkeypatch.setenv(SHARE, "0.5")
    facts, out = plan(*TINY, "--target=L4", "--estimate")
    assert facts["capacity_bytes"] == 23034 * 2**20 // 2 and facts["traffic_bytes"] is None
    assert list(facts["memory_parts"]) == ["weights", "optimizer", "gradients", "activations"]
    assert facts["memory_parts"]["weights"] == 4 * facts["parameters"]
    assert sum(facts["memory_parts"].values()) == facts["bytes_per_device"]
    assert f"11.2 GiB, which is 50% of the card's 22.5 GiB ({SHARE})" in out
    assert "must be within 90% of that: 10.1 GiB" in out
    monkeypatch.setenv(SHARE, "half")
    assert f"{SHARE} must be a share such as 0.8" in run("plan", *TINY, "--target=L4").err


def test_training_takes_the_whole_card_unless_told_otherwise(tiny_run, tmp_path, monkeypatch):
    seen, find = [], selection.find
    monkeypatch.setattr(selection, "find", lambda *a: seen.append(os.getenv(SHARE)) or find(*a))
    monkeypatch.setattr("meshrun.launch.running.train", lambda *_: None)
    succeed(*tiny(tmp_path), "--steps=4", "--log_every=1")
    with support.text_model(f"--model_dir={tiny_run}"):
        pass
    monkeypatch.setenv(SHARE, "0.3")
    succeed(*tiny(tmp_path), "--steps=4", "--log_every=1")
    assert seen == ["0.92", None, "0.3"]


def test_the_users_xla_flags_win(monkeypatch):
    scheduler = "xla_gpu_enable_latency_hiding_scheduler"
    assert gpu_options.compiler_options(8)[scheduler]
    assert scheduler not in gpu_options.compiler_options(1)
    monkeypatch.setenv("XLA_FLAGS", f"--{scheduler}=false")
    assert gpu_options.compiler_options(8) and scheduler not in gpu_options.compiler_options(8)


def test_the_advice_is_the_layout_that_those_gpus_get():
    weight = TensorSpec((("d_model", 1024), ("d_ff", 1024)), "float32")
    model = Footprint(frozenset({weight.dims}), (weight,), (weight,), ())

    def request(count):
        rules, batch = parse_rules("batch:batch,d_ff:model"), ("sequences_per_batch", 4)
        limits = {"memory_budget": 5 * 2**20, "max_model_parallelism": count}
        return layout.PlanRequest(count, rules, None, batch, 128, platform="gpu", **limits)

    alone, on_two = (layout.make_plan(request(count), model) for count in (1, 2))
    assert not alone.fits and on_two.fits and str(on_two.mesh) == "batch:1,model:2"
    assert "on 2 such devices, with 'batch:1,model:2'" in layout.advice(request(1), model, alone)


def test_flops_leave_out_the_gradient_that_nothing_reads():
    """A larger vocabulary adds the logits' three products, and none for the lookups."""
    small, large = (
        plan(*TINY, "--target=cpu", "--vocabulary=bytes", f"--extra_ids={ids}")[0]["flops_per_step"]
        for ids in (300, 300 + 1280)
    )
    assert large - small == 3 * 2 * (8 * 24) * 16 * 1280
