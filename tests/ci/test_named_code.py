"""The paths and functions that the developers' pages name are in the tree.

A function is written `name()` or `Class.name()`. Where "in `PATH`" follows it, or follows a list of
functions, that file must define it.
"""

import ast
import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "tools/python/chunkpoint"
PAGES = ["CONTRIBUTING.md", "docs/architecture.md"]
FOLDERS = ["backends", "base", "catalog", "engine", "tests", "tools"]
FUNCTION = r"`([\w.]+)\(\)`"
# Neither a pattern of tests, nor a placeholder in capitals, nor what a build makes.
PATH = re.compile(r"(?!build/|.*-N\.)([\w.-]+/[\w./-]*|[\w-]+\.(c|h|py|md))")


def locate(name):
    return next((top / name for top in (ROOT, PACKAGE) if (top / name).exists()), None)


def defined_in(path):
    text = path.read_text()
    if path.suffix != ".py":
        return set(re.findall(r"^\w[^(;\n]*?\b(\w+)\([^;{]*\)\n\{", text, re.MULTILINE))
    top = ast.parse(text).body
    scopes = [("", top), *((f"{n.name}.", n.body) for n in top if isinstance(n, ast.ClassDef))]
    return {at + n.name for at, body in scopes for n in body if isinstance(n, ast.FunctionDef)}


def missing(text):
    for code in re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL):
        words = code.strip("`").split()
        yield from (word for word in words if PATH.fullmatch(word) and not locate(word))
    for names, file in re.findall(r"((?:`[\w.]+\(\)`(?:,|\sand)?\s*)+)(?:in\s`([^`]+)`)?", text):
        for name in re.findall(FUNCTION, names):
            if file:
                paths = filter(None, [locate(file)])
            else:
                paths = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.c"))
            if not any(name in defined_in(path) for path in paths):
                yield name


@pytest.mark.parametrize("page", PAGES)
def test_every_path_and_function_exists(page):
    assert list(missing((ROOT / page).read_text())) == []


def test_a_lost_path_and_a_lost_or_moved_function_are_noticed():
    text = "`engine/gone.c`, `gone()` or `plan_cut()` and `Run.gone()` in `_run/_run.py`"
    assert list(missing(text)) == ["engine/gone.c", "gone", "plan_cut", "Run.gone"]


def test_the_map_has_the_layers_in_the_order_that_is_enforced():
    c = runpy.run_path(str(ROOT / ".ci/check_layers.py"))["LAYERS"]
    python = runpy.run_path(str(ROOT / ".ci/check_imports.py"))["LAYERS"]
    rows = re.findall(r"^\| `([\w/]+?)(?:/|\.py)` \|", (ROOT / PAGES[1]).read_text(), re.MULTILINE)
    assert rows == ["tools", *(folder.rstrip("/") for folder in c), *filter(None, python)]
