"""Several training files, mixed by weights or by temperature; and targets that lose characters."""

import collections
import itertools
import json
import shutil

import numpy as np
import pytest
import support
from packed_rows import unpacked
from support import PAIRS, VOCABULARY, losses, refuse, succeed, tiny, validations
from two_hosts import finish, launch  # noqa: F401

from meshrun.cluster import hosts
from meshrun.data.batches import file_data
from meshrun.data.objectives import objectives
from meshrun.data.tokenizers import round_trip
from meshrun.data.tokenizers.vocabulary import Bytes, SentencePieces, Vocabularies
from meshrun.errors import UsageError
from meshrun.job.spec import TrainFiles
from meshrun.settings.sections import Settings

LENGTHS = {"inputs": 16, "targets": 16}


@pytest.fixture
def mixed(tmp_path, monkeypatch):
    """Opens a.tsv, b.tsv and so on, whose inputs begin with their letter, in several windows."""
    monkeypatch.setattr(file_data, "_WINDOW_TOKENS", 4000)

    def open_them(sizes=(3900, 100), epochs=None, **settings):
        paths = [tmp_path / f"{letter}.tsv" for letter in "abc"[: len(sizes)]]
        for path, size in zip(paths, sizes, strict=True):
            path.write_text("".join(f"{path.stem}{n}\t{'x' * (n % 7)}.\n" for n in range(size)))
        files = TrainFiles(tuple(map(str, paths)), "", "pairs", (1,) * len(paths))
        words = Vocabularies.shared(Bytes())
        return file_data.open_for_training(
            files, LENGTHS, words, Settings.of(epochs=epochs, **settings)
        )

    return open_them


def inputs_of(data):
    batches = itertools.islice(data.batches(60, None), data.steps_left(60))
    return [Bytes().decode(ids) for batch in batches for ids, _ in unpacked(batch.features)]


def by_file(inputs):
    return dict(collections.Counter(text[0] for text in inputs))


@pytest.mark.parametrize(
    ("sizes", "settings", "expected"),
    [
        ((3900, 100), {"train_weights": "3,1"}, {"a": 3000, "b": 1000}),
        ((3900, 100), {"train_weights": "0.1, 0.9"}, {"a": 400, "b": 3600}),
        ((3600, 400), {"mixing_temperature": 2}, {"a": 3000, "b": 1000}),
        ((3001, 70, 3), {"mixing_temperature": 1}, {"a": 3001, "b": 70, "c": 3}),
    ],
)
def test_an_epoch_has_each_files_share(sizes, settings, expected, mixed):
    assert by_file(inputs_of(mixed(sizes, epochs=1, **settings))) == expected


def test_a_file_is_read_to_its_end_before_any_of_it_repeats(mixed):
    seen = inputs_of(mixed((3000, 1000), epochs=3, train_weights="1,3"))
    counts = collections.Counter(seen)
    assert len(counts) == 4000
    assert {(text[0], count) for text, count in counts.items()} == {("a", 1), ("b", 9)}
    for start in range(0, len(seen), 1000):  # The mix holds all through an epoch.
        assert by_file(seen[start : start + 1000])["a"] == pytest.approx(250, abs=60)


def test_a_resume_gives_the_same_batch_and_replays_nothing(mixed, monkeypatch, capsys):
    *_, before, expected = itertools.islice(mixed(train_weights="3,1").batches(50, None), 204)
    position, data, blocks = json.loads(json.dumps(before.position)), mixed(train_weights="3,1"), []
    read = data.stores[0].read
    monkeypatch.setattr(data.stores[0], "read", lambda some: blocks.extend(some) or read(some))
    np.testing.assert_equal(next(data.batches(50, position)).features, expected.features)
    assert before.epoch > 4 and len(blocks) < data.stores[0].block_count
    assert "starts over" not in capsys.readouterr().out
    next(mixed(train_weights="2,1").batches(50, position))
    assert "starts over" in capsys.readouterr().out


def test_hosts_draw_different_examples_in_the_same_shares(mixed, monkeypatch):
    shares = []
    for index in range(2):
        monkeypatch.setattr(hosts, "share", lambda index=index: hosts.Share(index, 2))
        shares.append(inputs_of(mixed(epochs=1, train_weights="3,1")))
    assert not set(shares[0]) & set(shares[1])
    assert by_file(shares[0]) == by_file(shares[1]) == {"a": 1500, "b": 500}
    with pytest.raises(UsageError, match="each of the 2 hosts needs one"):
        mixed((10, 1), train_weights="3,1")


def test_the_shares_and_passes_are_said(mixed, capsys):
    facts = mixed(train_weights="3,1").describe()
    out = " ".join(capsys.readouterr().out.split())
    assert "a.tsv 3,900 75.0% 0.769" in out and "b.tsv 100 25.0% 10" in out and "warning" not in out
    assert facts["examples"] == 4000 and facts["mixture"][1]["passes"] == 10
    mixed(mixing_temperature=0.01).describe()
    assert "b.tsv supplies less than one example" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sizes", "settings", "message"),
    [
        ((9, 9), {"train_weights": "1,2,3"}, "3 weights for 2"),
        *(((9, 9), {"train_weights": w}, "above 0") for w in ("3:1", "1,0", "1,nan", "1,inf", "")),
        ((9, 9), {"train_weights": "1,1", "mixing_temperature": 2}, "Give one of the two"),
        ((9,), {"mixing_temperature": 2}, "a pattern counts as one"),
        ((9, 0), {"mixing_temperature": 2}, "No examples in .*b.tsv"),
    ],
)
def test_refusals(sizes, settings, message, mixed):
    with pytest.raises(UsageError, match=message):
        mixed(sizes, **settings)


@pytest.fixture
def sources(tmp_path):
    """A pattern of two files, and one more file."""
    rows, folder = support.lines(PAIRS), tmp_path / "data"
    folder.mkdir()
    for name, start in (("a1", 0), ("a2", 60), ("b", 120)):
        (folder / f"{name}.tsv").write_text("\n".join(rows[start : start + 60]))
    return [f"--train_file={folder / name}" for name in ("a*.tsv", "b.tsv")]


def test_a_pattern_counts_as_one_also_in_the_saved_config(sources, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    run = [*sources, "--train_weights=1,3", "--log_every=1"]
    out = succeed(*tiny(whole, None), *run, "--steps=4")
    assert "a1.tsv and 1 more 120 25.0%" in " ".join(out.split()) and "no effect" not in out
    succeed(*tiny(parts, None), *run, "--steps=2")
    out = succeed("train", f"--model_dir={parts}", "--cpu_devices=1", "--steps=4")
    assert list(losses(parts)) == list(losses(whole)) and "starts over" not in out


@pytest.mark.thorough
def test_a_job_finds_its_sources_where_they_have_moved(sources, tmp_path):
    run = [*tiny("", None)[2:], *sources, "--train_weights=1,3", "--epochs=1", "--hold_out=0.1"]
    succeed("prepare", tmp_path / "job", *run)
    succeed("train", f"--model_dir={tmp_path / 'ordinary'}", *run)
    shutil.move(tmp_path / "data", tmp_path / "moved")
    moved = [flag.replace("/data/", "/moved/") for flag in sources]
    train = ["train", f"--job={tmp_path / 'job'}", f"--model_dir={tmp_path / 'model'}"]
    assert "mixes 2 sources" in refuse(*train, moved[0])
    succeed(*train, *moved)
    assert list(losses(tmp_path / "model")) == list(losses(tmp_path / "ordinary"))
    assert {"loss", "a1/loss", "b/loss"} <= validations(tmp_path / "model")[-1]["metrics"].keys()


@pytest.mark.thorough
def test_two_hosts_mix_and_hold_out(sources, launch, tmp_path):  # noqa: F811
    run = [*sources, "--mixing_temperature=3", "--hold_out=0.1", "--epochs=1", "--eval_every=99"]
    first, _ = finish(launch(*tiny(tmp_path / "model", None), *run))
    assert "Holding out" in first.out and "b/loss" in first.out
    assert support.metrics(tmp_path / "model")[-1]["epoch"] == 1


def losses_in(targets, words=None):
    words = words or SentencePieces(VOCABULARY.read_bytes(), 100)
    found = round_trip.Losses(words)
    found.add(targets, words.encode(targets))
    return found.summary


def test_what_targets_lose_is_counted_by_the_target():
    targets = ["one < two < one", "one\n  two <", "one\ntwo", "one <extra_id_0> two", "one two"]
    assert losses_in(targets) == {"lossy": 3, "lost": {"<": 2, "\n": 2, "  ": 1}, "uncounted": 0}
    assert losses_in(targets, Bytes()) == {"lossy": 0, "lost": {}, "uncounted": 0}


def test_a_late_character_is_named_after_the_counting_has_stopped(monkeypatch, capsys):
    monkeypatch.setattr(round_trip, "_DECODED_CHARACTERS", 50)
    round_trip.report(losses_in(["one <"] * 30 + ["one {"]) | {"examples": 31})
    out = capsys.readouterr().out
    assert "At least 11 of 31" in out and "20 more were not" in out and "'{' in 1." in out


def test_training_warns_of_targets_and_not_of_inputs(tmp_path, capsys):
    words = Vocabularies.shared(SentencePieces(VOCABULARY.read_bytes(), 100))
    path = tmp_path / "rows.jsonl"
    for pair, is_warned in ((("one <", "one"), False), (("one", "one\n<"), True)):
        path.write_text(json.dumps(dict(zip(("input", "target"), pair, strict=True))))
        file_data.open_files([str(path)], objectives.PAIRS, LENGTHS, words, Settings()).describe()
        out = capsys.readouterr().out
        assert ("never write: line breaks in 1, '<' in 1." in out) == is_warned
