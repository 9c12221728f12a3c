"""Lengths that nobody chose fill together, hold the data, and last through a resume."""

import json
import shlex

import numpy as np
import pytest
import real_data
import support
from support import DATA, PAIRS, VOCABULARY, bind, losses, metrics, refuse, succeed

from meshrun.data.batches import packing, row_shapes, tight_packing
from meshrun.data.examples import Examples
from meshrun.layout.row_cost import RowCost

MODEL = [f"--gin_file={DATA / 'tiny_without_shapes.gin'}", f"--vocabulary={VOCABULARY}"]
COST = RowCost(((44e6, 1, 0), (77e6, 0, 1), (12288, 2, 0), (12288, 1, 1), (12288, 0, 2)))


def train(folder, *flags, file=PAIRS):
    places = [f"--model_dir={folder}", f"--train_file={file}"]
    return ["train", *MODEL, *places, "--cpu_devices=1", "--log_every=1", *flags]


def plan(*flags, file=PAIRS):
    arguments = [*MODEL, f"--train_file={file}", "--target=cpu", "--estimate", "--json", *flags]
    return json.loads(succeed("plan", *arguments))


def labelled_sentences(count=3000):
    inputs = np.random.default_rng(0).gamma(4, 5, count).astype(int).clip(3, 90)
    return np.stack([inputs, np.full(count, 2)], axis=1)


@pytest.mark.parametrize("count", [1, 5, 1023, 2051])
def test_tight_rows_hold_every_example_once_and_none_overflows(count):
    sizes = np.random.default_rng(count).integers(1, [41, 13], (count, 2))
    rows = tight_packing.tight_fit(sizes, [40, 12])
    assert sorted(np.concatenate(rows)) == list(range(count))
    assert all(len(row) and (sizes[row].sum(axis=0) <= [40, 12]).all() for row in rows)


def test_tight_rows_are_fewer_and_stay_as_they_are():
    """A saved position counts rows, so any change to the packer would move it."""
    sizes = labelled_sentences()
    rows = tight_packing.tight_fit(sizes, [100, 10])
    assert len(rows) < 0.96 * len(packing.first_fit(sizes, [100, 10]))
    assert (len(rows), rows[300].tolist()) == (609, [1438, 1444, 1456, 1468, 1451])


@pytest.mark.parametrize(("platform", "multiple"), [("cpu", 2), ("gpu", 8), ("tpu", 8)])
def test_the_chosen_lengths_waste_less_and_keep_the_examples_in_a_row(platform, multiple):
    sizes = labelled_sentences()
    examples = Examples(sizes - 1, np.zeros(0))
    ranges = {"inputs": (int(sizes.max()), 512), "targets": (2, 512)}
    plain = {"inputs": 96, "targets": 32}
    chosen = list(row_shapes.choose(examples, plain, ranges, COST, platform).values())
    before, after = (
        len(packing.first_fit(sizes, [96, 32])),
        len(tight_packing.tight_fit(sizes, chosen)),
    )
    assert chosen[0] >= sizes.max() and chosen[0] % 8 == chosen[1] % multiple == 0
    assert after == pytest.approx(before, rel=0.17)
    assert after * COST.flops(*chosen) < 0.83 * before * COST.flops(96, 32)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "least", "examples_before"),
    [("SST-2", 0.88, 34), ("MRPC", 0.88, 16), ("newstest2013", 0.88, 31), ("SQuAD", 0.8, 35)],
)
def test_real_data_wastes_little_of_a_step(name, least, examples_before, tmp_path):
    file = real_data.write(name, support.shared("real"), tmp_path)
    flags = ["--pretrained=google-t5/t5-small", f"--train_file={file}", "--target=cpu", "--json"]
    facts = json.loads(succeed("plan", *flags))
    assert facts["useful_share"] >= least
    assert facts["examples_per_step"] == pytest.approx(examples_before, rel=0.2)


def test_the_useful_share_is_what_the_examples_would_take_unpadded(tmp_path):
    """By the FLOPs of whole graphs, for examples that are all alike."""
    (tmp_path / "a.tsv").write_text("".join(f"{n:09}\t{n:03}\n" for n in range(60)))

    def at(inputs, targets):
        flags = [f"--input_sequence_length={inputs}", f"--target_sequence_length={targets}"]
        return plan("--vocabulary=bytes", "--epochs=1", *flags, file=tmp_path / "a.tsv")

    alone, packed = at(10, 4), at(32, 24)
    assert (alone["useful_share"], packed["examples_per_step"]) == (pytest.approx(1), 24)
    expected = 3 * alone["flops_per_step"] / packed["flops_per_step"]
    assert packed["useful_share"] == pytest.approx(expected, rel=0.01) and expected < 0.8


@pytest.mark.parametrize(
    "bindings",
    [
        ["run.batch_size = ('tokens_per_batch', 256)"],
        [
            "import mesh_tensorflow.transformer.moe",
            "encoder/make_layer_stack.layers = [@SelfAttention, @moe.MoE1D]",
        ],
    ],
)
def test_a_batch_of_tokens_and_experts_keep_round_lengths(bindings):
    assert plan(*bind(*bindings))["lengths"] == {"inputs": 32, "targets": 32}


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped") / "whole"
    return folder, succeed(*train(folder, "--steps=6"))


def test_the_plan_says_what_a_step_holds_and_nothing_is_cut(shaped):
    folder, out = shaped
    facts = plan()
    assert facts["lengths"]["targets"] < 32 and "truncated" not in out
    assert f"about {facts['examples_per_step']:.0f} examples a step; " in out
    assert f"{facts['useful_share']:.0%} of the FLOPs on real tokens" in out
    seen = np.mean([record["examples"] for record in metrics(folder)])
    assert seen == pytest.approx(facts["examples_per_step"], rel=0.1)


@pytest.mark.parametrize("way", ["the same command", "bare", "naming the lengths"])
def test_a_resumed_run_keeps_its_rows(way, shaped, tmp_path, monkeypatch):
    succeed(*train(tmp_path, "--steps=3"))
    named = [f"--{name[:-1]}_sequence_length={n}" for name, n in plan()["lengths"].items()]
    monkeypatch.setitem(row_shapes._SHORT_MULTIPLES, "cpu", 64)  # As on another device.
    commands = {
        "the same command": train(tmp_path),
        "bare": ["train", f"--model_dir={tmp_path}", "--cpu_devices=1"],
        "naming the lengths": train(tmp_path, *named),
    }
    assert "starts over" not in succeed(*commands[way], "--steps=6")
    np.testing.assert_array_equal(losses(tmp_path), losses(shaped[0]))


@pytest.fixture
def longer(tmp_path):
    (tmp_path / "longer.tsv").write_text(PAIRS.read_text() + f"spell: 1\t{'one ' * 40}\n")
    return tmp_path / "longer.tsv"


def test_a_resume_on_data_that_its_rows_would_cut_names_the_flag(longer, tmp_path):
    succeed(*train(tmp_path / "m", "--steps=3"))
    again = train(tmp_path / "m", "--steps=4", file=longer)
    message = refuse(*again)
    assert "cannot hold" in message and message.endswith("with --target_sequence_length=64.")
    assert "truncated" not in succeed(*again, "--target_sequence_length=64")


def test_a_job_trains_alike_and_refuses_data_that_it_would_cut(shaped, longer, tmp_path):
    succeed("prepare", tmp_path / "job", *train("", "--steps=6")[1:3], *train("", "--steps=6")[4:])
    from_job = ["train", f"--job={tmp_path}/job"]
    succeed(*from_job, f"--model_dir={tmp_path}/m")
    np.testing.assert_array_equal(losses(tmp_path / "m"), losses(shaped[0]))
    message = refuse(*from_job, f"--model_dir={tmp_path}/other", f"--train_file={longer}")
    mend = shlex.split(message.partition("installed, run: ")[2])
    assert [word for word in mend if "train_file" in word] == [f"--train_file={longer}"]
    assert "prepare" in mend and "--target_sequence_length=64" in mend


def test_shaped_rows_limit_neither_validation_nor_prediction(shaped, tmp_path):
    with support.training_step(*train(tmp_path, "--steps=1", f"--eval_file={PAIRS}")) as run:
        assert run.training.validation.lengths == {"inputs": 4096, "targets": 4096}
    with support.text_model(f"--model_dir={shaped[0]}") as model:
        assert model.search.max_length == 512
