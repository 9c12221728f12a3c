"""Runs the commands that the README and the manual show, as they are typed there."""

import os
import re
import runpy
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
OTHER_PAGES = [ROOT / "CHANGELOG.md", *ROOT.glob("tools/*.md")]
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
    *("--parts", "--minutes", "--torch_python", "--data", "--text", "--work"),
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page, language):
    text = "\n".join(blocks(page, language)).replace("\\\n", " ")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page).lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def resolves(link, page):
    target, _, anchor = link.partition("#")
    linked = page.parent / target if target else page
    return linked.exists() and (not anchor or anchor in anchors(linked))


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
def test_flags_and_scripts_exist(page):
    text = page.read_text()
    known = {flag for name in [None, *COMMANDS] for flag in parser_for(name)._option_string_actions}
    known.add("--shuffle_span")  # The architecture page adds it.
    assert set(re.findall(r"(?<![\w-])--[a-z]\w++(?!-->)", text)) <= known | FOREIGN_FLAGS
    paths = re.findall(r"\b(?:tools|tests|examples|gin)/[\w/]+(?:\.\w+)?", text)
    paths += re.findall(r"`(meshrun/[\w/]+\.py)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES + OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_anchor_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)]*)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []
    assert len(set(anchors(page))) == len(anchors(page)), "Two headings have one anchor."


def test_the_pages_that_code_names_exist():
    files = [*ROOT.glob("meshrun/**/*.py"), *ROOT.glob("tools/**/*.py"), ROOT / "tools/setup"]
    named = r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?"
    links = {link for path in files for link in re.findall(named, path.read_text())}
    assert {link for link in links if not resolves(link, PAGES[0])} == set()


def test_the_readme_lists_every_page():
    rows = [line for line in prose(PAGES[0]).splitlines() if line.startswith("|")]
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", "\n".join(rows)))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_readme_shows_the_example_gin_file():
    assert blocks(PAGES[0], "gin") == [(ROOT / "examples/mesh.gin").read_text()]


def test_the_table_of_flags_is_current():
    generator = runpy.run_path(str(ROOT / "docs/flag_table.py"))
    page = generator["PAGE"].read_text()
    assert page == generator["with_current_table"](page), "Run: python docs/flag_table.py"
