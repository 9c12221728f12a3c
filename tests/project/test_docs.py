"""Runs the commands that the README and the manual show, as they are typed there."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import gin
import pytest
import support
from support import PAIRS, REFERENCE, ROOT, VOCABULARY, succeed

from meshrun.cli.commands import COMMANDS, parser_for
from meshrun.config.bindings import empty_gin_config
from meshrun.libraries.compat import seqio

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Flags of other programs, and of the scripts in tools/.
FOREIGN_FLAGS = {
    *("--accelerator", "--autocheckpoint", "--boot", "--default", "--image", "--internal"),
    *("--machine", "--maintenance", "--region", "--scopes", "--size", "--template", "--tunnel"),
    *("--type", "--workload"),
    *("--nodes", "--ntasks", "--gpus", "--gpu", "--gres", "--seed", "--python"),
    "--xla_gpu_deterministic_ops",
    "--thorough",
    "--quick",
    "--no",
    "--strip",
    "--wheels",
    *("--parts", "--minutes", "--torch_python", "--data", "--text"),
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page, language):
    text = "\n".join(blocks(page, language)).replace("\\\n", " ")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


@pytest.fixture
def users_folder(tiny_run, tmp_path, monkeypatch):
    """Has the files that the pages name. A local folder with a tiny model takes a hub name."""
    monkeypatch.chdir(tmp_path)
    succeed("export", f"--model_dir={tiny_run}", "--format=huggingface", "--export_dir=tiny")
    for name in ("google-t5/t5-small", "google/flan-t5-small"):
        shutil.copytree("tiny", name)
    shutil.copy(PAIRS, "pairs.tsv")
    shutil.copy(PAIRS, "AFINN-en-165.txt")
    for name, source in (("valid.tsv", "validation.tsv"), ("in.txt", "inputs.txt")):
        (tmp_path / name).write_text("\n".join(support.lines(REFERENCE / source)[:8]))
    return tmp_path


def test_every_shell_block_runs(users_folder):
    for words in (words for page in PAGES for words in commands(page, "sh")):
        if words[0] == "echo":
            piped = [sys.executable, "-m", *words[3:]]
            environment = support.environment()
            answer = subprocess.check_output(piped, input=words[1], env=environment, text=True)
            assert answer.count("\n") == 1, words
        elif words[0] == "meshrun":
            devices = (
                [] if re.search("report|plan|'data'|--cpu_dev", str(words)) else ["--cpu_devices=1"]
            )
            assert "no effect" not in succeed(*words[1:], *devices), words
        elif words[0] not in ("source", "pip", "tar"):  # The demo has a test of its own.
            assert os.access(ROOT / words[0], os.X_OK), words
    assert len(support.lines("out.txt")) == 8 and (users_folder / "out" / "report.html").exists()


def test_the_python_examples_run(users_folder, request):
    import toy_task  # noqa: F401

    toy, words = seqio.TaskRegistry.get("toy"), seqio.SentencePieceVocabulary(str(VOCABULARY), 100)
    features = dict.fromkeys(toy.output_features, seqio.Feature(words))
    seqio.TaskRegistry.add("my_task", toy.source, features, toy.preprocessors, None, toy.metric_fns)
    request.addfinalizer(lambda: seqio.TaskRegistry.remove("my_task"))
    with empty_gin_config():
        gin.parse_config(["run.sequence_length = 32", "meshrun/cpu_devices = 1"])
        for code in (code for page in PAGES for code in blocks(page, "python")):
            exec(code, {"__name__": "docs_example"})
    assert len(support.lines("out.txt-100")) == 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_scripts_and_links_exist(page):
    text = page.read_text()
    known = {flag for name in [None, *COMMANDS] for flag in parser_for(name)._option_string_actions}
    assert set(re.findall(r"(?<![\w-])--[a-z]\w+", text)) <= known | FOREIGN_FLAGS
    for path in re.findall(r"\b(?:tools|tests|examples|gin)/[\w/]+(?:\.\w+)?", text):
        assert (ROOT / path).exists(), path
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], anchor
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
