"""--hold_out: the split, validating on it, and what a resume may change."""

import contextlib
import itertools
import json

import pytest
import support
from packed_rows import unpacked
from support import PAIRS, REFERENCE, TOY, bind, losses, refuse, succeed, tiny, validations

from meshrun.cluster import hosts
from meshrun.data.batches import file_data, token_store
from meshrun.data.tokenizers.vocabulary import Bytes, Vocabularies
from meshrun.errors import UsageError
from meshrun.job import job_files
from meshrun.job.spec import TrainFiles
from meshrun.settings.sections import Settings

RUN = ("--hold_out=0.1", "--eval_examples=8", "--eval_every=2", "--log_every=1")
ROWS = [(f"q{n % 1000}", f"a{n}") for n in range(2000)]  # Each input twice, far apart.


def opened(folder, rows=ROWS, **settings):
    path = folder / "rows.tsv"
    path.write_text("".join(f"{text}\t{target}\n" for text, target in rows))
    files = TrainFiles((str(path),), "", "pairs")
    lengths, words = {"inputs": 16, "targets": 16}, Vocabularies.shared(Bytes())
    return file_data.open_for_training(
        files, lengths, words, Settings.of(header="no", epochs=1, **settings)
    )


def sides(folder, rows=ROWS, **settings):
    with contextlib.closing(opened(folder, rows, **settings)) as data:
        examples = (example for rows in data.every_row() for example in unpacked(rows))
        trained = [tuple(map(Bytes().decode, example)) for example in examples]
        return trained, list(data.stores[0].held_out())


def inputs(pairs):
    return {text for text, _ in pairs}


def test_every_example_is_on_one_side_with_its_equals(tmp_path, monkeypatch):
    monkeypatch.setattr(token_store, "_CHUNK_CHARACTERS", 500)  # Several held-out blocks.
    trained, held = sides(tmp_path, hold_out=0.2)
    assert sorted(trained + held) == sorted(ROWS) and not inputs(trained) & inputs(held)
    assert len(held) == pytest.approx(400, abs=80)
    spaced = [(f"q{gap}{n}", "a") for n in range(100) for gap in (" ", "  ")]
    held = sides(tmp_path, spaced, hold_out=0.2)[1]
    assert len(held) == 2 * len({text.split()[1] for text in inputs(held)}) > 0


def test_the_seed_decides_the_split_and_the_files_order_and_growth_do_not(tmp_path):
    held = inputs(sides(tmp_path, hold_out=0.2)[1])
    grown = [(f"new{n}", "a") for n in range(300)] + ROWS[::-1]
    assert inputs(sides(tmp_path, grown, hold_out=0.2)[1]) & inputs(ROWS) == held
    assert len(inputs(sides(tmp_path, hold_out=0.2, seed=1)[1]) & held) < len(held) / 2


def test_hosts_share_the_training_side_and_the_first_has_all_of_the_other(tmp_path, monkeypatch):
    trained, held = sides(tmp_path, hold_out=0.2)
    shares = []
    for index in range(3):
        monkeypatch.setattr(hosts, "share", lambda index=index: hosts.Share(index, 3))
        shares.append(sides(tmp_path, hold_out=0.2))
    assert sorted(itertools.chain(*(own for own, _ in shares))) == sorted(trained)
    assert [own for _, own in shares] == [held, [], []]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS[:5], {"hold_out": 0.001}, "takes none of the 5 examples"),
        ([("q1", "a"), ("q1", "a")], {"hold_out": 0.5}, "leaves nothing to train on"),
        (ROWS, {"hold_out": 0.1, "eval_file": ("valid.tsv",)}, "Give one of the two"),
    ],
)
def test_refusals(rows, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        opened(tmp_path, rows, **settings)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ({"hold_out": 0.1}, {"hold_out": 0.2}, "now has --hold_out=0.2"),
        ({"hold_out": 0.1}, {"hold_out": 0.1, "seed": 1}, "now has --hold_out=0.1 --seed=1"),
        ({"hold_out": 0.1}, {}, "now has no --hold_out"),
        ({}, {"hold_out": 0.1}, "began with no --hold_out"),
        (
            {"hold_out": 0.1},
            {"hold_out": 0.1, "input_column": "2", "target_column": "1"},
            "another input column",
        ),
    ],
)
def test_a_resume_cannot_move_examples_across(before, now, message, tmp_path):
    position = json.loads(json.dumps(next(opened(tmp_path, **before).batches(4, None)).position))
    next(opened(tmp_path, **before).batches(4, position))
    with pytest.raises(UsageError, match=message):
        next(opened(tmp_path, **now).batches(4, position))


def test_on_other_files_the_split_must_stay_too(tmp_path):
    position = next(opened(tmp_path, hold_out=0.1).batches(4, None)).position
    next(opened(tmp_path, ROWS[:900], hold_out=0.1).batches(4, position))
    with pytest.raises(UsageError, match="examples that it has trained on"):
        next(opened(tmp_path, ROWS[:900], hold_out=0.2).batches(4, position))


def test_a_run_validates_on_its_share_and_resumes_from_its_saved_config(tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    out = succeed(*tiny(whole), *RUN, "--steps=4", "--verbose")
    held = set(
        sides(tmp_path, [line.split("\t") for line in support.lines(PAIRS)], hold_out=0.1)[1]
    )
    shown = {(sample["input"], sample["target"]) for sample in validations(whole)[-1]["samples"]}
    assert shown and shown <= held
    assert "Holding out" in out and "8 examples of the held-out part of" in out
    assert "no effect" not in out

    succeed(*tiny(parts), *RUN, "--steps=2")
    resume = ["train", f"--model_dir={parts}", "--cpu_devices=1", "--steps=4"]
    config = (parts / "operative_config.gin").read_text()
    assert "began with --hold_out=0.1" in refuse(*resume, "--hold_out=0.3")
    assert (parts / "operative_config.gin").read_text() == config
    succeed(*resume)
    assert list(losses(parts)) == list(losses(whole))
    for resumed, expected in zip(validations(parts), validations(whole), strict=True):
        assert resumed | {"time": 0} == expected | {"time": 0}


@pytest.mark.parametrize("flag", ["--hold_out=0.1", support.thorough("--mixing_temperature=2")])
def test_a_task_is_refused(flag, tmp_path):
    task = [*TOY, "--gin_file=dataset.gin", *bind("MIXTURE_NAME = 'toy'")]
    assert "comes from a task" in refuse(*tiny(tmp_path, None), *task, flag, "--steps=1")


@pytest.mark.thorough
def test_t5s_own_reader_is_refused(tmp_path):
    ordered = bind("tsv_dataset_fn.shuffle_buffer_size = 1")
    assert "needs meshrun's reader" in refuse(*tiny(tmp_path), *RUN, *ordered, "--steps=1")


@pytest.mark.thorough
def test_plain_text_is_held_out_by_the_line(tmp_path):
    out = succeed(*tiny(tmp_path), *RUN, "--objective=span_corruption", "--steps=2")
    assert "packed rows of the held-out part" in out
    assert list(validations(tmp_path)[0]["metrics"]) == ["loss", "token_accuracy"]


@pytest.mark.thorough
def test_a_job_needs_no_tensorflow_and_takes_no_eval_file(tmp_path):
    succeed("prepare", tmp_path / "job", *tiny("")[2:], *RUN, "--steps=2")
    assert job_files.load(str(tmp_path / "job")).needs_tensorflow is None
    train = ["train", f"--job={tmp_path / 'job'}", f"--model_dir={tmp_path / 'model'}"]
    other = f"--eval_file={REFERENCE / 'validation.tsv'}"
    assert "Give one of the two" in refuse(*train, other)
    assert "validation at step 2" in succeed(*train)
