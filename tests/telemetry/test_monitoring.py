"""Metrics, warnings, profiles and the console, with runs broken on purpose to trip them."""

import gzip
import io
import json
import time

import jax
import numpy as np
import pytest
import support
from support import MICROBATCH, PAIRS, bind, lines, metrics, refuse, succeed, tiny, training_step

from meshrun.data.batches.file_data import FileData
from meshrun.io import console
from meshrun.layout import specs
from meshrun.libraries.compat import tf, tf1
from meshrun.telemetry import run_record
from meshrun.telemetry.health import Health
from meshrun.telemetry.progress import Progress
from meshrun.telemetry.throughput import Tally, Throughput


def before_each_batch(monkeypatch, act):
    batches = FileData.batches

    def hindered(data, *arguments):
        for number, batch in enumerate(batches(data, *arguments)):
            act(number)
            yield batch

    monkeypatch.setattr(FileData, "batches", hindered)


def test_each_logged_step_is_in_the_file_and_in_tensorboard(tiny_run):
    records = metrics(tiny_run)
    (path,) = tiny_run.glob("events.out.tfevents.*")
    events = [tf1.Event.FromString(raw.numpy()) for raw in tf.data.TFRecordDataset(str(path))]
    scalars = {e.step: {v.tag: v.simple_value for v in e.summary.value} for e in events}
    for record in records:
        expected = {k: v for k, v in record.items() if k not in ("step", "seconds", "time")}
        expected["memory_bytes/cpu:0"] = expected.pop("memory_bytes")["cpu:0"]
        assert scalars[record["step"]] == pytest.approx(expected, rel=1e-6)
        assert expected.keys() == {
            *("loss", "loss_per_token", "learning_rate", "gradient_norm", "epoch", "step_seconds"),
            *("examples", "examples_per_second", "examples_per_second_overall", "compilations"),
            *("tokens", "tokens_per_second", "tokens_per_second_overall", "memory_bytes/cpu:0"),
            *("input_wait_share", "input_wait_seconds"),
        }  # No utilization: a CPU's peak is unknown.
    assert [record["compilations"] for record in records] == [1] * 4
    examples = sum(record["examples"] for record in records)
    assert records[-1]["epoch"] == pytest.approx(examples / len(lines(PAIRS)), rel=0.2)


def test_counts_and_loss_per_token_agree_with_validation_on_the_same_examples(tmp_path):
    pairs = tmp_path / "few.tsv"
    pairs.write_text("".join(f"{line}\n" for line in lines(PAIRS)[:9]))
    still = ["--learning_rate=0", *bind("dropout_rate = 0.0", "Unitransformer.z_loss = 0")]
    succeed(*tiny(tmp_path / "m", pairs), "--epochs=1", f"--eval_file={pairs}", *still)
    (record,), (validated,) = metrics(tmp_path / "m"), support.validations(tmp_path / "m")
    assert record["examples"] == 9 and record["loss"] < 0.9 * record["loss_per_token"]
    assert record["loss_per_token"] == pytest.approx(validated["metrics"]["loss"], rel=1e-5)


def test_rates_leave_out_the_first_step_and_only_the_overall_ones_count_pauses():
    throughput = Throughput(seconds_at_peak=0.5)
    throughput.add(Tally(1, 10, 100, seconds=50.0))
    assert throughput.read()["tokens_per_second"] == 2
    throughput.add(Tally(1, 10, 100, seconds=4.0))
    throughput.read()
    throughput.add(Tally(1, 10, 100, seconds=2.0, input_seconds=0.5, paused_seconds=4.0))
    assert throughput.read() == {
        "step_seconds": 2,
        "examples_per_second": 5,
        "tokens_per_second": 50,
        "examples_per_second_overall": 2,
        "tokens_per_second_overall": 20,
        "input_wait_share": 0.25,
        "utilization": 0.25,
    }
    throughput.add(Tally(1, 10, 100, seconds=1e-6))  # Seen to finish with the step before.
    assert throughput.read()["step_seconds"] == pytest.approx(1)


def test_a_normal_run_gets_no_warning(tmp_path):
    assert "warning" not in succeed(*tiny(tmp_path), "--steps=40")


def test_a_slow_pipeline_is_input_bound(tmp_path, monkeypatch):
    before_each_batch(monkeypatch, lambda _: time.sleep(0.3))
    out = succeed(*tiny(tmp_path), "--steps=12")
    assert out.count("warning: The run is input-bound") == 1
    assert "input-bound" in run_record.read(str(tmp_path))["warnings"][0]


def test_rows_of_padding_are_warned_of(tmp_path):
    (tmp_path / "short.tsv").write_text("1\t" + "one two three four five six seven " * 4 + "\n")
    out = succeed(*tiny(tmp_path / "m", tmp_path / "short.tsv"), "--steps=6")
    assert "warning: The batches are mostly padding" in out


def test_a_data_function_that_keeps_compiling_is_warned_of(tmp_path, monkeypatch):
    before_each_batch(monkeypatch, lambda number: jax.jit(lambda x: x + 1)(np.ones(number + 1)))
    assert "warning: The run keeps compiling" in succeed(*tiny(tmp_path), "--steps=14")
    assert metrics(tmp_path)[-1]["compilations"] > 3


def test_a_known_device_has_a_utilization_and_a_warning_when_it_is_low(tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "peak_flops", lambda kind: 1e15)
    assert "warning: The devices run far below their peak" in succeed(*tiny(tmp_path), "--steps=6")
    record = metrics(tmp_path)[-1]
    with training_step(*tiny(tmp_path), "--steps=7") as run:
        assert record["utilization"] == pytest.approx(
            run.step.portable.flops / 1e15 / record["step_seconds"]
        )


def test_only_uneven_or_idle_devices_are_warned_of():
    def warnings(busy, memory, step_seconds=1.0):
        health = Health(positions_per_step=100, seconds_at_peak=0.3)
        health.compare_busy_time(dict(zip("ab", busy, strict=True)))
        health.compare_memory(dict(zip("ab", memory, strict=True)))
        for _ in range(5):
            health.add(Tally(1, 1, 90, step_seconds), compilations=0, is_last=False)
        return " ".join(health.warnings.values())

    assert warnings([1.0, 0.8], [10, 9]) == ""
    assert "b was busy for 1 s of a step, and a for 0.3 s" in warnings([0.3, 1.0], [10, 9])
    assert "a has used 30 B, and b only 9 B" in warnings([1.0, 0.8], [30, 9])
    assert "at 7.5% of it" in warnings([1.0, 0.8], [10, 9], step_seconds=4.0)


def compilers_count(step):
    from meshrun.graph.lowering import stablehlo

    exported = jax.export.deserialize(bytearray(step.portable.module.content))
    return stablehlo.flops_before_partitioning(exported)


def test_the_flop_count_is_within_a_tenth_of_the_compilers(tmp_path):
    """With t5-small's widths: in a tiny model, the ops between the products would dominate."""
    widths = bind("d_model = 512", "d_ff = 2048", "d_kv = 64", "num_heads = 8", f"{MICROBATCH} = 0")
    with training_step(*tiny(tmp_path), "--steps=1", "--batch_size=32", *widths) as run:
        assert run.step.portable.flops == pytest.approx(compilers_count(run.step), rel=0.1)


def test_a_profile_is_written_and_its_costliest_ops_are_printed(tiny_run, tmp_path):
    out = succeed(*tiny(tmp_path), "--steps=4", "--log_every=1", "--profile_steps=1:3")
    assert "only steps 2 to 3 can be traced" in out and "costliest ops of steps 2 to 3" in out
    ops = run_record.read(str(tmp_path))["profile"]["ops"]
    assert ops[0]["op"] in out and ops[0]["share"] >= ops[-1]["share"] > 0
    assert all(op["calls"] == int(op["calls"]) for op in ops)  # Whole steps, and no others.
    (for_xprof,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    (for_perfetto,) = tmp_path.glob("plugins/profile/*/*.trace.json.gz")
    planes = jax.profiler.ProfileData.from_file(str(for_xprof)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    assert [dict(event.stats)["step_num"] for event in events if event.name == "train"] == [2, 3]
    assert len(json.loads(gzip.decompress(for_perfetto.read_bytes()))["traceEvents"]) > 100
    assert list(support.losses(tmp_path)) == list(support.losses(tiny_run))


@pytest.mark.parametrize(
    ("steps", "message"),
    [("7", "such as 5:7"), ("3:2", "such as 5:7"), ("9:12", "runs steps 1 to 4")],
)
def test_steps_that_cannot_be_profiled(steps, message, tmp_path):
    assert message in refuse(*tiny(tmp_path), "--steps=4", f"--profile_steps={steps}")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "no_color", "has_bar", "has_colour"),
    [(Terminal, "", True, True), (Terminal, "1", True, False), (io.StringIO, "", False, False)],
)
def test_the_bar_and_the_colours(stream, no_color, has_bar, has_colour, monkeypatch):
    monkeypatch.setattr("sys.stdout", out := stream())
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    progress = Progress(0, 2)
    for step in (1, 2):
        progress.update(step, 0.5)
        console.warn("careful")
    progress.close()
    text = out.getvalue()
    assert ("\r" in text, "step 2/2" not in text, "\033" in text) == (has_bar, has_bar, has_colour)
