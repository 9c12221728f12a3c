"""A Hugging Face folder's own settings: its generation_config.json, and an export's templates."""

import json
import shutil
import subprocess

import pytest
import support
from support import REFERENCE, ROOT, TOY, lines, refuse, succeed

import meshrun
from meshrun.errors import UsageError

HARD = REFERENCE / "hard_inputs.txt"
SETTINGS = {"num_beams": 4, "repetition_penalty": 3.0, "min_length": 4, "max_length": 13}
AS_FLAGS = {"beam_size": 4, "length_penalty": 1, "repetition_penalty": 3}
AS_FLAGS |= {"min_decode_length": 3, "max_decode_length": 12}
pytestmark = pytest.mark.filterwarnings("ignore:.*reached the limit")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    model = f"--pretrained={REFERENCE / 't5_1_0'}"
    succeed("export", *TOY, model, "--format=huggingface", f"--export_dir={folder}")
    (folder / "generation_config.json").unlink()
    return folder


def with_keys(plain, folder, keys, file="generation_config.json"):
    path = shutil.copytree(plain, folder / "model") / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return path.parent


def search_of(*arguments):
    with support.text_model(*arguments) as model:
        return str(model.search)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_folder_gives_the_defaults_and_the_run_says_so(file, plain, tmp_path):
    folder = with_keys(plain, tmp_path, SETTINGS, file)
    files = [f"--input_file={HARD}", f"--output_file={tmp_path}/out"]
    said = succeed("predict", f"--pretrained={folder}", "--cpu_devices=1", *files)
    expected = meshrun.load(plain, cpu_devices=1).predict(lines(HARD), **AS_FLAGS)
    assert lines(tmp_path / "out") == expected != lines(REFERENCE / "t5_1_0" / "hard_greedy.txt")
    assert "gives the defaults for decoding: max_length 13, min_length 4, num_beams 4" in said


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ({"do_sample": True}, [], "sampling from the top 50 at temperature 1, up to 512"),
        ({"do_sample": True, "top_p": 0.5}, ["--beam_size=2"], "beam search with 2 beams, up to"),
        ({"num_beams": 3}, ["--temperature=2"], "sampling at temperature 2, up to"),
        ({"num_beams": 3}, ["--n_best=2"], "beam search with 3 beams, length_penalty 1, up to"),
        ({"temperature": 0.5, "max_length": 20, "typical_p": 0.5}, [], "greedy, up to 512"),
        ({"max_length": 9, "max_new_tokens": 20}, [], "greedy, up to 20"),
        ({"bad_words_ids": [[5]], "num_beams": 2}, ["--generation_config={}"], "greedy, up to 512"),
    ],
)
def test_keys_mean_what_they_do_in_transformers_and_flags_win(
    keys, flags, expected, plain, tmp_path
):
    assert search_of(f"--pretrained={with_keys(plain, tmp_path, keys)}", *flags).startswith(
        expected
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bad_words_ids": [[5]], "eos_token_id": [1, 7]}, "sets bad_words_ids, eos_token_id"),
        ({"do_sample": True, "num_beams": 2}, "sets do_sample with num_beams"),
        ({"num_beams": "many"}, "has a bad value"),
    ],
)
def test_keys_that_cannot_be_followed_stop_decoding(keys, message, plain, tmp_path):
    folder = with_keys(plain, tmp_path, keys)
    with pytest.raises(UsageError, match=message):
        meshrun.load(folder, cpu_devices=1)


@pytest.fixture(scope="module")
def tuned(plain, tmp_path_factory):
    """Adapters with a template and labels, on a base that has beams and a limit."""
    folder = tmp_path_factory.mktemp("tuned")
    base = with_keys(plain, folder, {"num_beams": 2, "max_length": 3}).rename(folder / "base")
    (folder / "rows.csv").write_text("digit,label\n1,0\n2,1\n" + "1 " * 20 + ",0\n")
    flags = [f"--train_file={folder}/rows.csv", "--input_template=spell: {digit} 3"]
    flags += ["--labels=0=one three,1=two three", "--lora_rank=2", "--input_sequence_length=10"]
    flags += ["--batch_size=2", "--steps=1", "--cpu_devices=1"]
    succeed("train", f"--pretrained={base}", f"--model_dir={folder}/run", *flags)
    for kind in ("huggingface", "peft"):
        succeed(
            "export",
            f"--model_dir={folder}/run",
            f"--format={kind}",
            f"--export_dir={folder}/{kind}",
        )
    return folder


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("name", ["run", "huggingface", "peft"])
def test_an_export_predicts_as_its_source_does(name, tuned):
    base = {"lora_base": tuned / "base"} if name == "peft" else {}
    model = meshrun.load(tuned / name, cpu_devices=1, **base)
    assert model.predict(["2", "4 5"]) == ["two three", "four five three"]
    opened = model._model
    assert str(opened.search) == "beam search with 2 beams, length_penalty 1, up to 512 tokens"
    assert (opened.runner.job.settings.model.labels, opened.lengths["inputs"]) == (
        "0=one three,1=two three",
        10,
    )


@pytest.mark.parametrize("kind", ["huggingface", support.thorough("peft")])
def test_the_cards_code_applies_the_template_the_limit_and_the_labels(kind, tuned):
    card, python = (tuned / kind / "README.md").read_text(), ROOT / ".venv-peers/bin/python"
    assert str(tuned.parent) not in card and "labels = {'one three': '0'" in card
    if not python.exists():
        pytest.skip("run tools/peers/install")
    code = card.partition("```python\n")[2].partition("```")[0]
    code = code.replace('"BASE"', '"../base"')
    code += "print(predict({'digit': 2}), '|', predict({'digit': '4 5 6 7 8 9 1 2'}))"
    done = subprocess.run([python, "-c", code], cwd=tuned / kind, capture_output=True, text=True)
    assert done.stdout.endswith("two three | four five six three\n"), done.stdout + done.stderr


def test_an_export_keeps_the_flags_for_decoding(plain, tmp_path):
    export = ["export", f"--pretrained={plain}", "--format=huggingface", f"--export_dir={tmp_path}"]
    assert "Add --length_penalty=1" in refuse(*export, "--beam_size=2")
    flags = ["--temperature=0.5", "--top_p=0.9", "--min_decode_length=2", "--max_decode_length=19"]
    succeed(*export, *flags)
    assert search_of(f"--pretrained={tmp_path}") == search_of(f"--pretrained={plain}", *flags)
