"""Plans for GPUs that are not here: their memory, and what XLA's real GPU compiler makes."""

import dataclasses
import json
import os
import re

import numpy as np
import pytest
import support
from plans import TINY, needs_compiler, plan, with_compiler
from steps import SGD, one_step
from support import MICROBATCH, ROOT, bind, run, succeed, tiny, training_step

from meshrun.errors import UsageError
from meshrun.layout import gpu_options, remedies, specs
from meshrun.layout import plan as layout
from meshrun.layout.memory import HEADROOM
from meshrun.layout.mesh import parse_rules
from meshrun.layout.tensors import Footprint, TensorSpec
from meshrun.runtime.devices import product_speed, selection
from meshrun.runtime.xla import hlo, roofline
from meshrun.runtime.xla.programs import TrainStep

SHARE = gpu_options.SHARE_VARIABLE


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
    assert 0 < facts["estimated_utilization"] < 1 and "run time" in done.stderr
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
        before, started.step = started.step, TrainStep(portable, started.step.mesh)
        started.step.hyperparameters = before.hyperparameters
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
    monkeypatch.setattr("meshrun.training.trainer.train", lambda *_: None)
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
    assert "on 2 such devices, with 'batch:1,model:2'" in remedies.advice(request(1), model, alone)


XL_SHAPED = [  # One layer of T5 1.1 XL in each stack, on a small share of the card.
    *("--gin_file=models/t5.1.1.xl.gin", *bind("num_layers = 1"), "--vocabulary=bytes"),
    *("--input_sequence_length=512", "--target_sequence_length=128", "--batch_size=32"),
    *("--target=RTX4090", "--estimate"),
]


def test_the_cheapest_remedies_come_first_and_really_fit():
    tight = [*XL_SHAPED, "--memory_limit=1500MiB"]
    facts = plan(*tight, "--optimizer=adamw")[0]
    assert facts["estimated_step_seconds"] is None
    here, elsewhere = facts["advice"].split(" As it is, ")
    assert "such devices" in elsewhere and "such devices" not in here
    flags = re.findall(r"--\w+=\w+", here)
    assert flags[:2] == ["--optimizer=adafactor", "--lora_rank=8"]
    for flag in flags:
        assert plan(*tight, "--optimizer=adamw", flag)[0]["fits"], flag


def test_lora_is_advised_only_where_it_fits_and_can_be_used(tmp_path):
    least = plan(*XL_SHAPED, "--lora_rank=8", "--memory_limit=1MiB")[0]["bytes_per_device"]

    def advice(share):
        return plan(*XL_SHAPED, f"--memory_limit={int(share * least / HEADROOM)}")[0]["advice"]

    assert advice(1.05).startswith("It would fit with --lora_rank=8")
    assert advice(0.99).startswith("It would fit on 2 such devices with --lora_rank=8")
    from_scratch = [*tiny(tmp_path), *bind("d_model = 512", "d_ff = 4096"), "--memory_limit=15MB"]
    assert "--lora_rank" in plan(*from_scratch[1:], "--target=2xH100", "--estimate")[0]["advice"]
    message = support.refuse("prepare", tmp_path / "job", *from_scratch[2:], "--target=2xH100")
    assert "needs an estimated" in message and "--lora_rank" not in message


def test_an_estimated_plan_gives_a_steps_time_and_the_runs():
    """The one step that was measured on an H100 took 0.288 s."""
    base = ["--gin_file=models/t5.1.1.base.gin", "--batch_size=128", "--rewrites=no"]
    base += ["--input_sequence_length=512", "--target_sequence_length=114"]
    facts, out = plan(*base, "--target=H100", "--estimate", "--steps=50000")
    assert facts["estimated_step_seconds"] == pytest.approx(0.288, rel=0.15)
    hours = facts["estimated_step_seconds"] * 50_000 / 3600
    assert facts["estimated_hours"] == pytest.approx(hours)
    assert f"{hours:.1f} hours for 50,000 steps" in out and "step time" in out


def test_a_tpu_and_this_cpu_get_a_time_too(monkeypatch):
    facts, _ = plan(*TINY, "--target=v4-8", "--estimate")
    assert facts["estimated_utilization"] == pytest.approx(0.4)
    monkeypatch.setattr(product_speed, "flops_per_second", lambda _: 1e9)
    facts, out = plan(*TINY, "--cpu_devices=2", "--steps=1000")
    assert facts["estimated_step_seconds"] == pytest.approx(1.6 * facts["flops_per_step"] / 1e9)
    assert "minutes for 1,000 steps" in out and "a matrix product timed here" in out
    assert plan(*TINY, "--target=cpu", "--steps=9")[0]["estimated_hours"] is None
    facts, out = plan(*TINY)
    assert facts["steps"] is None and "--steps or --epochs says how many" in out
    assert plan(*TINY, *bind("utils.run.train_steps = 7"))[0]["steps"] == 7


def test_flops_leave_out_the_gradient_that_nothing_reads():
    """A larger vocabulary adds the logits' three products, and none for the lookups."""
    small, large = (
        plan(*TINY, "--target=cpu", "--vocabulary=bytes", f"--extra_ids={ids}")[0]["flops_per_step"]
        for ids in (300, 300 + 1280)
    )
    assert large - small == 3 * 2 * (8 * 24) * 16 * 1280
