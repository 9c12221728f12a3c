"""tools/: its index, and the names and paths that its scripts use. No script is run."""

import ast
import functools
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tools"
SORTED = ("benchmarks", "checks", "records", "common")
SCRIPTS = sorted(TOOLS.rglob("*.py"))
COMMON = {path.stem for path in TOOLS.glob("common/*.py")}
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda p: str(p.relative_to(TOOLS)))


def nodes(source):
    """Yields the nodes of a script, and of the scripts that it holds as strings."""
    for node in ast.walk(ast.parse(source)):
        yield node
        if re.search(r"(?m)^(from \S+ )?import .*\n", text_of(node)):
            yield from nodes(node.value)


def text_of(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def imports(source):
    """Returns the dotted name of everything imported, by the name that it is bound to."""
    found = {}
    for node in nodes(source):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return found


@functools.cache
def names_in(module):
    """Returns the names that a module defines or imports outside its functions and classes."""
    found, waiting = set(), [ast.parse(module.read_text())]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
        else:
            waiting += ast.iter_child_nodes(node)
    return found


def resolves(dotted):
    """Whether a name such as meshrun.io.cache.folder is a module, or is defined in one."""
    first, *rest = dotted.split(".")
    homes = {"meshrun": ROOT, "prove_gpu": TOOLS, "support": ROOT / "tests" / "helpers"}
    path = homes.get(first, TOOLS / "common") / first
    while rest and path.is_dir() and any((path / n).exists() for n in (rest[0], f"{rest[0]}.py")):
        path /= rest.pop(0)
    module = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return module.exists() and (not rest or rest[0] in names_in(module))


def paths_in(script):
    """Yields the files that a script names in its text, or builds from a known folder."""
    source = script.read_text()
    folders = {"ROOT": ROOT, "TOOLS": TOOLS, "COMMON": TOOLS / "common"}
    for name in re.findall(r"\b(?:tools|tests)/[\w/]+(?:\.\w+)?", source):
        yield ROOT / name
    for folder, names in re.findall(r'\b(ROOT|TOOLS|COMMON)((?: / "\w[\w./]*")+)', source):
        yield folders[folder].joinpath(*re.findall(r'"(.*?)"', names))
    for name in re.findall(r'peer_environment\.command\(\s*"(.*?)"', source):
        yield TOOLS / "peers" / name
    for name in re.findall(r'__file__\)\.with_name\("(.*?)"', source):
        yield script.with_name(name)


def test_the_index_names_every_tool_and_no_other():
    listed = re.findall(r"(?m)^\| `([\w./]+?)/?` \|", (TOOLS / "README.md").read_text())
    tools = [path for path in TOOLS.glob("[a-z]*") if path.name not in SORTED]
    tools += [path for folder in SORTED for path in TOOLS.glob(f"{folder}/*.py")]
    assert sorted(listed) == sorted(str(path.relative_to(TOOLS)) for path in tools)


@each_script
def test_the_names_that_a_script_uses_exist(script):
    source = script.read_text()
    imported = imports(source)
    used = set(imported.values())
    for node in nodes(source):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in imported:
            used.add(f"{imported[node.value.id]}.{node.attr}")
        if re.fullmatch(r"(meshrun|prove_gpu)(\.\w+)+(:\w+)?(?<!\.json)", text_of(node)):
            used.add(node.value.replace(":", "."))  # It is patched, preloaded or launched by name.
    ours = {"meshrun", "prove_gpu", "support", *COMMON}
    used = {name for name in used if name.split(".")[0] in ours and not name.endswith("__name__")}
    assert not [name for name in used if not resolves(name)]


@each_script
def test_the_files_that_a_script_names_exist(script):
    assert not [path for path in paths_in(script) if not path.exists()]


@each_script
def test_a_script_finds_the_root_and_the_shared_modules(script):
    source = script.read_text()
    for levels in re.findall(r"ROOT = Path\(__file__\)\.resolve\(\)\.parents\[(\d)\]", source):
        assert script.parents[int(levels)] == ROOT
    uses_common = COMMON & {name.split(".")[0] for name in imports(source).values()}
    if uses_common and script.parent.name not in ("common", "prove_gpu"):
        assert 'sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "common"))' in source


def test_no_script_hides_a_library_or_a_shared_module():
    """A script's own folder comes first on its path, and so does tools/common."""
    names = [path.stem for folder in SORTED for path in TOOLS.glob(f"{folder}/*.py")]
    installed = [folder for folder in sys.path if folder.endswith("site-packages")]
    assert len(set(names)) == len(names)
    assert not sys.stdlib_module_names & set(names)
    assert not [name for name in names if PathFinder.find_spec(name, installed)]


def test_a_stale_name_is_noticed():
    assert resolves("meshrun.launch.route.train") and resolves("measure.Program")
    assert not any(map(resolves, ["meshrun.quiet", "meshrun.launch.route.absent", "measure.x"]))
    assert imports('CODE = """\nfrom meshrun import quiet\n"""') == {"quiet": "meshrun.quiet"}
