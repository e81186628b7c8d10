"""The check that the Python package's imports point down, on small packages made for it."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized

CHECK = Path(__file__).parents[2] / ".ci/check_imports.py"
FOR_ANNOTATIONS = "if TYPE_CHECKING:\n    "


def complaints(folder, modules):
    for name, text in modules.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, CHECK, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr.strip()


def test_imports_may_point_down_and_annotations_may_point_back(tmp_path):
    modules = {
        "dcp.py": "from ._run import _a",
        "_run/_a.py": "from .._engine._b import x\nfrom . import _c\nfrom .._errors import Error",
        "_run/_c.py": FOR_ANNOTATIONS + "from ._a import A",
    }
    assert complaints(tmp_path, modules) == ""


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("from .._run import _a", "_run/_a.py"),
        ("def late():\n    from .._run._a import x", "_run/_a.py"),
        (FOR_ANNOTATIONS + "from ..dcp import Reader", "dcp.py"),
    ],
)
def test_an_import_that_points_up_is_named(tmp_path, text, target):
    said = complaints(tmp_path, {"_run/_a.py": "", "_engine/_b.py": text})
    assert said.startswith("_engine/_b.py:") and f"imports {target}, which is above it" in said


def test_a_cycle_a_strange_folder_and_a_large_one_are_named(tmp_path):
    cycle = {f"_run/_{a}.py": f"from . import _{b}" for a, b in ("ab", "bc", "ca")}
    said = complaints(tmp_path, {**cycle, "_misc/_d.py": "", "_engine/_e.py": "\n" * 5001})
    assert "_run/_a.py -> _run/_b.py" in said
    assert "_misc/_d.py belongs to no layer" in said and "_engine has 5001 lines" in said
