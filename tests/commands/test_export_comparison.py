"""An export for CTranslate2, and the comparison with its source that ends each export."""

import ast
import importlib.util
import re

import ctranslate2
import pytest
import support
from support import REFERENCE, TOY, lines, refuse, run, succeed

from meshrun.commands.export import command
from meshrun.data.tokenizers import Bytes
from meshrun.data.tokenizers.vocabulary import SentencePieces
from meshrun.models import huggingface_tokenizer

HARD = lines(REFERENCE / "hard_inputs.txt")


def export(case, folder, form, *flags):
    model = [*TOY, f"--pretrained={REFERENCE / case}", "--max_decode_length=32"]
    return ["export", *model, f"--export_dir={folder}/new", f"--format={form}", *flags]


def translate(folder, texts):
    """With the options of the folder's README."""
    words = SentencePieces(support.VOCABULARY.read_bytes(), 0)
    options = ast.literal_eval(re.search("options = (.*)", (folder / "README.md").read_text())[1])
    tokens = [[*(words.pieces[i] for i in ids), "</s>"] for ids in words.encode(texts)]
    results = ctranslate2.Translator(str(folder)).translate_batch(tokens, **options)
    return [words.decode([words.id_of(piece) or 2 for piece in r.hypotheses[0]]) for r in results]


@pytest.mark.parametrize("case", support.CASES)
def test_ctranslate2_gives_the_originals_predictions(case, tmp_path):
    said = succeed(*export(case, tmp_path, "ctranslate2"))
    assert "In CTranslate2, 4 of 4 predictions are the source's." in said
    assert translate(tmp_path / "new", HARD) == lines(REFERENCE / case / "hard_greedy.txt")
    assert huggingface_tokenizer.is_in(str(tmp_path / "new"))


def test_a_quantized_export_is_smaller_and_still_right(tmp_path):
    assert "In CTranslate2" in succeed(
        *export("t5_1_0", tmp_path, "ctranslate2", "--quantization=int8")
    )
    assert ctranslate2.Translator(str(tmp_path / "new")).compute_type.startswith("int8")
    assert translate(tmp_path / "new", ["spell: 1 2"]) == ["one two"]


@pytest.mark.parametrize("form", ["ctranslate2", "scoring", support.thorough("saved_model")])
def test_an_export_with_a_wrong_weight_is_found_out(form, tmp_path, monkeypatch):
    values = command.Export.values

    def with_a_mistake(self, variables):
        found = values(self, variables)
        return found | {"shared/embedding": found["shared/embedding"][::-1]}

    monkeypatch.setattr(command.Export, "values", with_a_mistake)
    result = run(*export("t5_1_0", tmp_path, form))
    assert result.code == 1 and "does not behave as its source" in result.err


def test_a_runtime_that_is_absent_is_named(tmp_path, monkeypatch):
    find, absent = importlib.util.find_spec, ("ctranslate2", "torch")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: name not in absent and find(name, *more)
    )
    assert "pip install ctranslate2" in refuse(*export("t5_1_0", tmp_path, "ctranslate2"))
    said = succeed(*export("t5_1_0", tmp_path, "huggingface"))
    assert re.search("not compared with its source, since that needs .*torch", said)


def test_a_vocabulary_of_bytes_has_transformers_names():
    names = huggingface_tokenizer.token_names(Bytes().spec, 384)
    assert (names[1], names[3 + ord("a")], names[259]) == ("</s>", "a", "<extra_id_0>")
    assert len(set(names)) == 384
