"""No text is cut at a limit that nobody chose, in any way of using a model."""

import json
import shutil

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, TOY, lines, refuse, succeed, tiny

import meshrun
from meshrun.data.writers import line_output
from meshrun.errors import MeshrunError, UsageError
from meshrun.inference import text_model
from meshrun.inference.decoding.batch import Beam
from meshrun.job import job_files
from meshrun.libraries import versions

REFERENCE_MODEL = [*TOY, f"--pretrained={REFERENCE / 't5_1_0'}", "--cpu_devices=1"]
ANSWER = "one two three four five six seven eight nine red green blue one three five seven nine red"
ANSWER += " blue two four six eight green nine seven five three one blue"


def predicted(folder, model, texts, *flags):
    """The predictions, and what the run said."""
    (folder / "in.txt").write_text("".join(f"{text}\n" for text in texts))
    files = [f"--input_file={folder}/in.txt", f"--output_file={folder}/out.txt"]
    said = succeed("predict", *model, *files, *flags)
    return lines(folder / "out.txt"), said


def own(model_dir):
    return [f"--model_dir={model_dir}", "--cpu_devices=1"]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    """A model that answers a short input with thirty words."""
    folder = tmp_path_factory.mktemp("counter")
    (folder / "pairs.tsv").write_text(f"spell\t{ANSWER}\nreverse\tred\n")
    flags = ["--target_sequence_length=48", "--steps=300", "--dropout=0", "--header=no"]
    succeed(*tiny(folder / "model", folder / "pairs.tsv"), *flags)
    return folder / "model"


@pytest.fixture(scope="module")
def tuned_on_short_pairs(counter):
    """It has not forgotten its long answer, and was validated on that."""
    folder = counter.parent
    (folder / "short.tsv").write_text("reverse\tred\nreverse: blue\tblue\n")
    flags = [f"--train_file={folder}/short.tsv", f"--eval_file={folder}/pairs.tsv", "--steps=1"]
    flags += ["--learning_rate=1e-9", "--input_sequence_length=8", "--target_sequence_length=8"]
    flags += [f"--pretrained={counter}", "--batch_size=8", "--header=no", "--cpu_devices=1"]
    succeed("prepare", folder / "job", *flags)
    succeed("train", f"--job={folder}/job", f"--model_dir={folder}/tuned")
    return folder / "tuned"


@pytest.fixture(scope="module")
def loaded():
    return meshrun.load(
        REFERENCE / "t5_1_0/model.ckpt-1200", module_import="toy_task", cpu_devices=1
    )


def test_short_training_pairs_limit_no_prediction(tuned_on_short_pairs, tmp_path):
    found, said = predicted(tmp_path, own(tuned_on_short_pairs), ["spell"])
    assert found == [ANSWER] and "warning" not in said
    assert meshrun.load(tuned_on_short_pairs, cpu_devices=1).predict(["spell"]) == [ANSWER]


def test_nor_one_in_validation(tuned_on_short_pairs):
    (record,) = support.validations(tuned_on_short_pairs)
    assert record["metrics"]["exact_match"] == 100


def test_nor_an_export(tuned_on_short_pairs, tmp_path):
    succeed(
        "export", *own(tuned_on_short_pairs), "--format=huggingface", f"--export_dir={tmp_path}"
    )
    assert json.loads((tmp_path / "generation_config.json").read_text())["max_length"] == 513


def test_a_job_that_can_build_nothing_reads_and_writes_whole_texts(
    tuned_on_short_pairs, tmp_path, monkeypatch
):
    job = tuned_on_short_pairs.parent / "job"
    monkeypatch.setattr(versions, "can_prepare", lambda: False)
    monkeypatch.setenv("MESHRUN_CACHE_DIR", str(tmp_path / "cache"))
    model = [f"--job={job}", *own(tuned_on_short_pairs)]
    found, said = predicted(tmp_path, model, ["spell", "reverse " * 100], "--log_probs")
    assert json.loads(found[0])["prediction"] == ANSWER and "truncated" not in said
    programs = job_files.load(str(job)).programs
    long = {
        p.request.kind.name: p.request.rows for p in programs if p.request.lengths[0][1] == 4096
    }
    assert long == {"encode": 1, "step": 1, "score": 1}


def test_a_saved_model_writes_whole_texts_and_cuts_no_input(tuned_on_short_pairs, tmp_path):
    from meshrun.libraries.compat import tf

    succeed("export", *own(tuned_on_short_pairs), f"--export_dir={tmp_path}", "--batch_size=1")
    served = tf.saved_model.load(str(tmp_path))
    result = served.signatures["serving_default"](inputs=tf.constant(["spell"]))
    assert result["outputs"].numpy().tolist() == [ANSWER.encode()] and result["ended"].numpy().all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="--input_sequence_length"):
        served.signatures["serving_default"](inputs=tf.constant(["red " * 512]))


def test_lengths_to_which_training_cut_its_pairs_are_limits(tmp_path):
    (tmp_path / "pairs.tsv").write_text(f"{'red ' * 40}\tone\nspell: 2\ttwo\n")
    succeed(*tiny(tmp_path / "model", tmp_path / "pairs.tsv"), "--steps=1", "--header=no")
    succeed(
        "export", *own(tmp_path / "model"), "--format=huggingface", f"--export_dir={tmp_path}/x"
    )
    for model in (own(tmp_path / "model"), [f"--pretrained={tmp_path}/x", "--cpu_devices=1"]):
        with support.text_model(*model) as opened:
            assert len(opened.encode("inputs", ["red " * 40])[0]) == 32
            assert opened.search.max_length == 512  # No target was cut.


def test_the_length_of_pre_training_is_no_limit(tmp_path):
    text = REFERENCE / "targets.txt"
    succeed(*tiny(tmp_path, text), "--steps=1", "--objective=span_corruption")
    with support.text_model(*own(tmp_path)) as opened:
        assert len(opened.encode("inputs", ["red " * 200])[0]) == 201


def test_beams_end_only_at_max_decode_length(counter, tmp_path):
    assert predicted(tmp_path, own(counter), ["spell"], "--beam_size=4")[0] == [ANSWER]
    found, said = predicted(
        tmp_path, own(counter), ["spell"], "--beam_size=4", "--max_decode_length=20"
    )
    assert found[0].split() == ANSWER.split()[:20] and "reached the limit of 20" in said


def test_the_end_of_a_long_input_is_read(loaded):
    inputs = ["spell: 1", *("red " * 1182 + last for last in ("1", "2"))]
    scores = loaded.score(inputs, ["one"] * 3)
    assert scores[1] != scores[2] and scores[0] == pytest.approx(0, abs=0.1)
    rows = {max(dict(r.lengths).values()): r.rows for r in loaded._model.runner._programs}
    assert rows == {32: 8, 2048: 2}  # The short input is not padded to the long ones.


def test_short_inputs_leave_the_caches_of_long_ones(tmp_path):
    with support.text_model(*REFERENCE_MODEL, "--max_decode_length=4") as model:
        assert model.predict(["red " * 600, *["spell: 1"] * 40])[1:] == ["one"] * 40
        steps = [request for request in model.runner._programs if request.kind.name == "step"]
    assert {dict(step.lengths)["inputs"]: step.rows for step in steps} == {48: 64, 1024: 16}


def test_a_text_past_the_limit_stops_the_run(loaded, tmp_path):
    with pytest.raises(UsageError, match=r"4,097 tokens, .* --input_sequence_length=4097 reads"):
        loaded.predict(["red " * 4096])
    with pytest.raises(UsageError, match="--target_sequence_length=5001 reads"):
        loaded.score(["spell"], ["red " * 5000])
    found, said = predicted(
        tmp_path, REFERENCE_MODEL, ["spell: 1 " * 3000], "--input_sequence_length=7"
    )
    assert found == ["one"] and "1 input truncated to 7 tokens" in said


def test_a_prediction_that_the_default_limit_would_cut_stops_the_run(loaded, monkeypatch):
    def ending_in(ids):
        monkeypatch.setattr(text_model.TextModel, "decode", lambda *_: iter([[Beam(ids)]]))
        return loaded.predict(["spell"])

    varied = [token for a in range(3, 19) for b in range(19, 35) for token in (a, b)]
    with pytest.raises(UsageError, match=r"did not end within 512 tokens.* --max_decode_length"):
        ending_in(varied)
    with pytest.warns(UserWarning, match="limit of 512 tokens in a loop"):
        ending_in(varied[:64] * 8)


def test_a_line_break_is_escaped_and_read_back(tmp_path, monkeypatch):
    texts = ["first\nsecond", "C:\\new\\\r\n\\d\u2028end"]
    decoded = iter(texts)
    monkeypatch.setattr(text_model.TextModel, "texts", lambda *_: [next(decoded)])
    found, _ = predicted(tmp_path, REFERENCE_MODEL, ["spell: 1", "spell: 2"])
    assert found == [r"first\nsecond", r"C:\\new\\\r\n\d\u2028end"]
    gold = tmp_path / "gold.jsonl"
    gold.write_text("".join(json.dumps({"input": t[0], "target": t}) + "\n" for t in texts))
    files = [f"--predictions_file={tmp_path}/out.txt", f"--output_file={tmp_path}/metrics"]
    succeed("eval", f"--eval_file={gold}", *files, "--metrics=exact_match")
    assert json.loads((tmp_path / "metrics").read_text())["exact_match"] == 100


@given(st.lists(st.sampled_from([*"\\\\\n\r\x85nra ", "u0085"])).map("".join))
def test_escaping_loses_nothing(text):
    line = line_output.escaped(text)
    assert len(line.splitlines()) <= 1 and line_output.unescaped(line) == text


def test_the_nth_copy_of_an_input_gets_its_nth_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("meshrun.inference.windows._BATCHES", 1)
    texts = ["spell: 1", "spell: 1", *["spell: 2"] * 32, "spell: 1"]  # The last in a later window.
    flags = ["--temperature=5", "--max_decode_length=32"]
    found, _ = predicted(tmp_path, REFERENCE_MODEL, texts, *flags)
    (line,), _ = predicted(tmp_path, REFERENCE_MODEL, texts[:1], *flags, "--num_samples=3")
    samples = [one["prediction"] for one in json.loads(line)["candidates"]]
    assert [*found[:2], found[-1]] == samples and len(set(samples)) == 3


@pytest.mark.filterwarnings("ignore:.*reached the limit")
def test_calls_without_a_seed_go_on_drawing(loaded):
    def sample(count, **seed):
        return loaded.predict(["spell: 3"] * count, temperature=5, max_decode_length=32, **seed)

    first, seeded, second = sample(3), sample(6, seed=0), sample(3)
    assert first + second == seeded and len(set(seeded)) == 6


def test_repeated_files_are_all_read(tmp_path):
    for name, text in {"a": "spell: 1", "b": "spell: 2", "c": "one", "d": "two"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    inputs = [f"--input_file={tmp_path}/{name}" for name in "ab"]
    succeed("predict", *REFERENCE_MODEL, *inputs, f"--output_file={tmp_path}/out")
    assert lines(tmp_path / "out") == ["one", "two"]
    targets = [f"--target_file={tmp_path}/{name}" for name in "cd"]
    succeed("score", *REFERENCE_MODEL, *inputs, *targets, f"--output_file={tmp_path}/out")
    assert list(map(float, lines(tmp_path / "out"))) == pytest.approx([0, 0], abs=0.1)
    twice = [f"--predictions_file={tmp_path}/{name}" for name in "cd"]
    assert "--predictions_file is repeated" in refuse(
        "eval", f"--eval_file={support.PAIRS}", *twice
    )


def test_mistakes_in_num_samples_are_refused_before_any_model_is_built(tiny_run, monkeypatch):
    monkeypatch.setattr(
        "meshrun.launch.job_cache.find_or_prepare", support.fail_with(AssertionError())
    )
    command = ["predict", *own(tiny_run), f"--input_file={REFERENCE / 'inputs.txt'}"]
    assert "Set --temperature" in refuse(*command, "--num_samples=2")
    assert "at most 1,024" in refuse(*command, "--num_samples=65536", "--temperature=1")


def test_many_samples_are_decoded_for_few_inputs_at_a_time(tmp_path, monkeypatch):
    def refusing(_model, texts, wanted, *_):
        raise UsageError(f"{len(texts) * wanted.num_samples} at once")

    monkeypatch.setattr(text_model.TextModel, "decode", refusing)
    (tmp_path / "in").write_text("spell: 1\n" * 5000)
    flags = [f"--input_file={tmp_path}/in", "--num_samples=1024", "--temperature=1"]
    flags += [f"--output_file={tmp_path}/out"]
    assert refuse("predict", *REFERENCE_MODEL, *flags).endswith(" 2048 at once")


@pytest.mark.parametrize("kind", ["huggingface", "bundle", "orbax"])
def test_a_folder_that_is_deleted_before_the_first_call(kind, tmp_path):
    folder = tmp_path / "model"
    if kind == "huggingface":
        support.tiny_huggingface_model(folder)
    else:
        succeed(*tiny(folder), "--steps=1", f"--checkpoint_format={kind}")
    model = meshrun.load(folder, cpu_devices=1)
    shutil.rmtree(folder)
    with pytest.raises(MeshrunError, match=str(folder)):
        model.score(["spell: 1"], ["one"])
