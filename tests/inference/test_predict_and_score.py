"""Predictions and scores: against the original's, and beyond them."""

import json
import select
import shutil
import subprocess
import threading
import time

import fsspec
import numpy as np
import pytest
import support
from support import REFERENCE, TOY, bind, copy_of, lines, mesh, refuse, succeed

from meshrun.checkpoints import selection
from meshrun.data.writers import line_output
from meshrun.errors import UsageError
from meshrun.inference import windows

INPUTS, HARD, TARGETS = (
    REFERENCE / name for name in ("inputs.txt", "hard_inputs.txt", "targets.txt")
)
LAYOUTS = {"one": mesh("batch:1", 1), "2x2": mesh("batch:2,model:2", 4)}


@pytest.fixture
def model(tmp_path):
    return copy_of("t5_1_0", tmp_path)


def as_the_original(model_dir, *gin_files, layout="one"):
    files = [f"--gin_file={name}" for name in (model_dir / "operative_config.gin", *gin_files)]
    return [*TOY, f"--model_dir={model_dir}", *files, *LAYOUTS[layout]]


def subcommand(name, model_dir):
    return [name, *TOY, f"--model_dir={model_dir}", "--cpu_devices=1"]


def predict(model_dir, texts, *more):
    source, output = model_dir / "in.txt", model_dir / "out.txt"
    source.write_text("".join(f"{text}\n" for text in texts))
    out = succeed(
        *subcommand("predict", model_dir),
        f"--input_file={source}",
        f"--output_file={output}",
        *more,
    )
    return lines(output), out


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        support.thorough("t5_1_0", "one"),
        ("t5_1_1", "2x2"),
        support.thorough("t5_1_0", "2x2"),
        support.thorough("t5_1_1", "one"),
    ],
)
def test_the_originals_predictions_and_scores(case, layout, tmp_path):
    model = copy_of(case, tmp_path)
    for search, inputs, expected in (
        ("greedy_decode.gin", INPUTS, "greedy.txt"),
        ("greedy_decode.gin", HARD, "hard_greedy.txt"),
        ("beam_search.gin", HARD, "hard_beam.txt"),
    ):
        files = bind(f"input_filename = '{inputs}'", f"output_filename = '{tmp_path}/out'")
        succeed(*as_the_original(model, "infer.gin", search, layout=layout), *files)
        assert lines(tmp_path / "out-1200") == lines(model / expected)
    assert not (tmp_path / "out-0").exists()  # "all" leaves step 0 out.
    files = bind(
        f"inputs_filename = '{INPUTS}'",
        f"targets_filename = '{TARGETS}'",
        f"scores_filename = '{tmp_path}/s'",
    )
    succeed(*as_the_original(model, "score_from_file.gin", layout=layout), *files)
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "s.scores"), np.loadtxt(model / "scores.txt"), atol=1e-3
    )
    assert lines(tmp_path / "s.targets") == lines(TARGETS)
    report = support.placement(model)
    assert (
        report["ok"]
        and not report["warnings"]
        and len(report["devices"]) == (1 if layout == "one" else 4)
    )


def test_one_line_for_each_line_in_order(model):
    texts = ["", *lines(HARD), "", "spell: 1 " * 30, ""]
    limit = "--input_sequence_length=32"
    predictions, out = predict(model, texts, limit, support.ORIGINALS_LIMIT)
    assert len(predictions) == len(texts) and predictions[1:-3] == lines(model / "hard_greedy.txt")
    assert "1 input truncated to 32 tokens" in out
    with support.text_model(*TOY, f"--model_dir={model}", limit) as loaded:
        (ids,) = loaded.encode("inputs", [texts[-2]])
    assert len(ids) == 32 and ids[-1] == 1


def test_standard_input_to_standard_output(model):
    arguments = [*subcommand("predict", model), support.ORIGINALS_LIMIT]
    result = support.run_process(*arguments, stdin=HARD.read_text(), LC_ALL="C")
    assert (result.code, result.out) == (0, (model / "hard_greedy.txt").read_text())
    assert (
        "Placement OK" in result.err
        and "WARNING" not in result.err
        and "tensorflow" not in result.err
    )


def test_a_line_down_an_open_pipe_is_answered_before_the_next_is_sent(model):
    command = support.command(*subcommand("predict", model), support.ORIGINALS_LIMIT)
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, env=support.environment(), bufsize=0) as process:
        try:
            answers = []
            for line in ("spell: 1", "spell: 2 3", "spell: 4 \u00e9", "spell: 5"):
                process.stdin.write(f"{line}\n".encode())
                assert select.select([process.stdout], [], [], 200)[0], f"No answer to {line}"
                answers.append(process.stdout.readline().decode().strip())
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert [*answers[:2], answers[3]] == ["one", "two three", "five"]


def test_a_pipes_mistake_reaches_the_reader_of_its_windows():
    def lines_then_a_mistake():
        yield from "abc"
        raise UsageError("line 4")

    assert list(windows.of(iter("abc"), 8, may_wait=True)) == [list("abc")]
    with pytest.raises(UsageError, match="line 4"):
        list(windows.of(lines_then_a_mistake(), 8, may_wait=True))


def test_input_is_read_one_window_at_a_time(model):
    with support.text_model(*TOY, f"--model_dir={model}") as loaded:
        endless = iter(lambda: "spell: 1", None)
        assert len(next(loaded.runner.windows(endless))) == 32 * 64


def test_log_probabilities_equal_scores(model):
    records = [
        json.loads(line) for line in predict(model, lines(HARD), "--n_best=3", "--beam_size=4")[0]
    ]
    assert [record["prediction"] for record in records] == lines(model / "hard_beam.txt")
    assert {len(record["candidates"]) for record in records} == {3}
    found = [
        (r["input"], one["prediction"], one["log_prob"]) for r in records for one in r["candidates"]
    ]
    pairs = model / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"input": i, "target": t}) + "\n" for i, t, _ in found))
    succeed(*subcommand("score", model), f"--input_file={pairs}", f"--output_file={model}/scores")
    np.testing.assert_allclose(
        np.loadtxt(model / "scores"), [entry[2] for entry in found], atol=1e-4
    )


def test_the_seed_makes_sampling_repeatable(model):
    def sample(seed):
        return predict(model, lines(HARD), "--temperature=1", "--num_samples=2", f"--seed={seed}")[
            0
        ]

    first = sample(1)
    assert first == sample(1) != sample(2)
    assert any(
        len({one["prediction"] for one in json.loads(line)["candidates"]}) == 2 for line in first
    )


def test_checkpoint_selection(model, tmp_path):
    files = bind(f"input_filename = '{INPUTS}'", f"output_filename = '{tmp_path}/out'")
    command = [*as_the_original(model, "infer.gin"), *files]
    assert "Its steps are 0, 1200" in refuse(*command, *bind("infer_checkpoint_step = 1000"))
    (model / "checkpoint").unlink()
    succeed(*command, *bind("infer_checkpoint_step = [0, -1]"))
    assert lines(tmp_path / "out-1200") == lines(model / "greedy.txt") != lines(tmp_path / "out-0")


def test_following_a_live_run(tiny_run, tmp_path, monkeypatch):
    from meshrun.checkpoints.directory import ModelDirectory

    monkeypatch.setattr(selection, "POLL_SECONDS", 0.01)
    (tmp_path / "model.ckpt-2.index").touch()
    steps = selection.select(ModelDirectory(str(tmp_path)), None)
    assert next(steps) == 2

    def finish():
        time.sleep(0.05)
        for name in ("model.ckpt-4.meshrun.json", "model.ckpt-4.index"):
            shutil.copy(tiny_run / name, tmp_path)

    threading.Thread(target=finish).start()
    assert list(steps) == [4]


def test_scores_from_a_task(model, tmp_path):
    settings = bind(f"scores_filename = '{tmp_path}/s'", "run.dataset_split = 'validation'")
    succeed(*as_the_original(model, "score_from_task.gin"), *settings)
    pairs = REFERENCE / "validation.tsv"
    succeed(*subcommand("score", model), f"--input_file={pairs}", f"--output_file={tmp_path}/file")
    np.testing.assert_allclose(
        np.loadtxt(tmp_path / "s.scores"), np.loadtxt(tmp_path / "file"), atol=1e-4
    )
    # Each word of this vocabulary is a token, and EOS is one more.
    expected = [str(len(line.split("\t")[1].split()) + 1) for line in lines(pairs)]
    assert lines(tmp_path / "s.lengths") == expected


@pytest.mark.parametrize("case", ["lm", "delimited_lm", "aligned", "student_teacher"])
def test_other_model_types_predict_and_score(case, tmp_path):
    start = [*TOY, f"--pretrained={support.DATA}/recorded/{case}", f"--gin_file={case}.gin"]
    texts, pairs = tmp_path / "in.txt", tmp_path / "pairs.tsv"
    texts.write_text("spell: 1 2\nreverse: red\n")
    succeed("predict", *start, f"--input_file={texts}", f"--output_file={tmp_path}/out")
    pairs.write_text("spell: 1\tone\nspell: 1\tone two three\n")
    succeed("score", *start, f"--input_file={pairs}", f"--output_file={tmp_path}/scores")
    short, long = np.loadtxt(tmp_path / "scores")
    assert long < short < 0
    with support.text_model(*start) as model:
        inputs = model.encode("inputs", lines(texts))
        found = support.decoded(model, lines(texts))
        assert lines(tmp_path / "out") == list(map(model.vocabularies.targets.decode, found))
        # Scoring is another graph, and must find no likelier first token.
        tokens = range(1, 128)  # Mesh-TF pads the vocabulary, and an untrained model uses it all.
        for ids, predicted in zip(inputs, found, strict=True):
            examples = [{"inputs": ids, "targets": [token]} for token in tokens]
            if case == "lm":
                examples = [{"targets": [*(-i for i in ids), token]} for token in tokens]
            scores = model.score(examples)
            assert np.ptp(scores) > 0.1
            chances = np.exp(scores)
            chances = [1 - chances.sum(), *chances]  # Id 0 is padding, which has no score.
            assert np.argmax(chances) == predicted[0] and np.ptp(chances) > 0.01


def test_a_language_model_continues_a_tasks_examples(tmp_path):
    start = [
        *TOY,
        f"--pretrained={support.DATA}/recorded/lm",
        "--gin_file=lm.gin",
        "--gin_file=infer_from_task.gin",
    ]
    settings = ["num_priming_tokens = 2", "decode_from_dataset.dataset_split = 'validation'"]
    succeed(*start, *bind(f"output_filename = '{tmp_path}'", *settings))
    count = len(lines(REFERENCE / "validation.tsv"))
    assert [
        len(lines(tmp_path / f"toy_lm_{end}")) for end in ("0_predictions", "inputs", "targets")
    ] == [count] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--beam_size=2", "--temperature=1"], "Beam search cannot sample"),
        (["--num_samples=2"], "Set --temperature"),
        (["--n_best=3", "--beam_size=2"], "Raise --beam_size"),
        (["--checkpoint_step=5"], "Its steps are 0, 1200"),
        ([f"--output_file={INPUTS}"], "--output_file is repeated"),
        (["--input_file=absent.txt"], "No file matches"),
    ],
)
def test_bad_requests(arguments, message, model):
    assert message in refuse(
        *subcommand("predict", model),
        f"--input_file={INPUTS}",
        f"--output_file={model}/o",
        *arguments,
    )


def test_an_empty_input_is_an_error_and_writes_nothing(model):
    (model / "in").touch()
    assert "is empty" in refuse(
        *subcommand("predict", model), f"--input_file={model}/in", f"--output_file={model}/out"
    )
    assert not (model / "out").exists()


def test_a_placeholder_path_is_named(model):
    assert "--gin_param=\"input_filename = 'FILE'\"" in refuse(*as_the_original(model, "infer.gin"))


@pytest.fixture
def precious(tmp_path, monkeypatch):
    """Inputs that can be named in many ways."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "set").mkdir()
    for name in ("a.tsv", "b.tsv", "set/validation.tsv", "set/train.tsv", "other.txt"):
        (tmp_path / name).write_text("spell: 1\tone\n")
    (tmp_path / "link.txt").symlink_to("b.tsv")
    (tmp_path / "same").symlink_to(".")
    (tmp_path / "hard.txt").hardlink_to("b.tsv")
    return tmp_path


@pytest.mark.parametrize(
    "flags",
    [
        "predict --input_file=*.tsv --output_file=b.tsv",
        "predict --input_file=~/?.tsv --output_file=set/../b.tsv",
        "predict --input_file=*.tsv --output_file=link.txt",
        "predict --input_file=l*.txt --output_file=b.tsv",
        "predict --input_file=*.tsv --output_file=same/b.tsv",
        "predict --input_file=*.tsv --output_file=hard.txt",
        "predict --input_file=file://HERE/*.tsv --output_file=b.tsv",
        "predict --input_file=*.tsv --output_file=file://HERE/b.tsv",
        "score --input_file=*.tsv --output_file=b.tsv",
        "score --input_file=other.txt --target_file=[b].tsv --output_file=b.tsv",
        "eval --eval_file=other.txt --eval_file=*.tsv --output_file=b.tsv",
        "eval --eval_file=*.tsv --save_predictions=link.txt",
        "eval --eval_file=set --save_predictions=set/validation.tsv",
        "eval --eval_file=set --output_file=set/train.tsv",
    ],
)
def test_no_spelling_of_an_input_defeats_the_overwrite_guard(flags, precious):
    flags = [flag.replace("HERE", str(precious)) for flag in flags.split()]
    assert "would overwrite an input" in refuse(*flags, "--model_dir=absent")


def test_the_guard_knows_standard_inputs_file_and_lets_other_outputs_be(precious, monkeypatch):
    with open("b.tsv") as file:
        monkeypatch.setattr("sys.stdin", file)
        assert "would overwrite" in refuse("predict", "--model_dir=absent", "--output_file=b.tsv")
        line_output.check_destination("other.txt", ["-", "*.tsv", "set"])
    (precious / "set" / "earlier_predictions.csv").touch()
    line_output.check_destination("set/earlier_predictions.csv", ["set"])


def test_the_guard_on_a_bucket(monkeypatch):
    """A file system in memory stands for the bucket, under both of its protocol's names."""

    class Bucket(fsspec.get_filesystem_class("memory")):
        protocol, store, pseudo_dirs = ("gs", "gcs"), {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return path.rpartition("://")[2].rstrip("/")

    bucket = Bucket()
    bucket.pipe_file("gs://data/in/a.txt", b"text")
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: bucket)
    monkeypatch.setattr("meshrun.io.buckets.require", lambda *_: None)
    for source in ("gs://data/in/*.txt", "gcs://data/in/*.txt", "gcs://data/in/a.txt"):
        for output in ("gs://data/in/a.txt", "gcs://data/in/a.txt"):
            with pytest.raises(UsageError, match="would overwrite"):
                line_output.check_destination(output, [source])
        line_output.check_destination("gs://data/in/a.jsonl", [source])


def test_the_originals_modes_keep_their_inputs_too(model):
    (model / "texts").mkdir()
    for name in ("in", "out.targets"):
        (model / "texts" / name).write_text("spell: 1\n")
    scoring = bind(
        "run.mode = 'score_from_strings'",
        f"score_from_strings.inputs = '{model}/texts/in'",
        f"score_from_strings.targets = '{model}/texts/out.*'",
        f"save_scores.scores_filename = '{model}/texts/out'",
    )
    assert "would overwrite an input" in refuse(*as_the_original(model), *scoring)


def test_one_checkpoints_output_is_not_the_next_ones_input(model):
    (model / "texts").mkdir()
    (model / "texts" / "in").write_text("spell: 1\n")
    predicting = bind(
        "run.mode = 'infer'",
        "run.eval_checkpoint_step = [0, 1200]",
        f"decode_from_file.input_filename = '{model}/texts/*'",
        f"decode_from_file.output_filename = '{model}/texts/out'",
    )
    succeed(*as_the_original(model), *predicting)
    assert len(lines(model / "texts" / "out-1200")) == 1
    assert "would overwrite an input" in refuse(*as_the_original(model), *predicting)
