"""The check that includes and calls point down, on small trees made for it."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized

CHECK = Path(__file__).parents[2] / ".ci/check_layers.py"
HEADERS = [
    "backends/hub/hub.h",
    "backends/storage.h",
    "base/map.h",
    "engine/include/chunkpoint/chunkpoint.h",
    "engine/log/log.h",
    "tools/cli/cli.h",
]


def check(folder, *arguments):
    command = [sys.executable, CHECK, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def check_calls(folder, calls):
    """Each file defines the function that it is named for, and calls the given ones."""
    for source, callees in calls.items():
        body = "".join(f"void {name}(void); {name}();" for name in callees)
        write(folder / source, f"void {Path(source).stem}(void) {{ {body} }}\n")
        subprocess.run(["cc", "-c", source, "-o", f"{source}.o"], cwd=folder, check=True)
    return check(folder, "--objects", ".", *calls)


@pytest.mark.parametrize(
    ("source", "include", "objection"),
    [
        ("engine/store/a.c", '"engine/log/log.h"', None),
        ("engine/object/a.c", "<chunkpoint/chunkpoint.h>", None),
        ("base/a.c", "<stdio.h>", None),
        ("tools/cli/a.c", '"cli.h"', None),
        ("tests/base/a.c", '"engine/log/log.h"', None),
        ("engine/chunk/a.c", '"engine/log/log.h"', "engine/log/ is above engine/chunk/"),
        ("engine/chunk/a.c", '"../log/log.h"', "engine/log/ is above engine/chunk/"),
        ("catalog/a.c", "<chunkpoint/chunkpoint.h>", "engine/include/ is above catalog/"),
        ("engine/files/a.c", '"backends/storage.h"', None),
        ("backends/a.c", '"backends/hub/hub.h"', None),
        ("engine/files/a.c", '"backends/hub/hub.h"', "through backends/storage.h alone"),
        ("catalog/a.c", '"backends/hub/hub.h"', "through backends/storage.h alone"),
        ("tools/cli/a.c", "<base/map.h>", "only the public API"),
        ("tools/bench/a.c", '"tools/cli/cli.h"', "only the public API"),
        ("engine/include/chunkpoint/a.h", '"base/map.h"', "only public headers"),
        ("engine/new/a.c", '"base/map.h"', "belongs to no layer"),
    ],
)
def test_only_includes_that_point_down_pass(tmp_path, source, include, objection):
    for name in [*HEADERS, source]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / source).write_text(f"#include {include}\n")
    done = check(tmp_path, source)
    assert done.returncode == (1 if objection else 0)
    assert (objection or "") in done.stderr


def test_calls_down_and_within_a_pair_pass(tmp_path):
    calls = {"engine/log/a.c": ["b", "c"], "engine/log/b.c": ["a"], "base/c.c": ["elsewhere"]}
    done = check_calls(tmp_path, calls)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_upward_call_fails_without_any_include(tmp_path):
    done = check_calls(tmp_path, {"engine/log/a.c": [], "base/b.c": ["a"]})
    assert done.returncode == 1
    assert done.stderr == "base/b.c: calls a in engine/log/a.c: engine/log/ is above base/\n"


@pytest.mark.parametrize("callees", [("b", "c", "a"), ("b", "ac", "b")])
def test_a_cycle_of_three_fails_within_a_folder(tmp_path, callees):
    done = check_calls(
        tmp_path, dict(zip(["base/a.c", "base/b.c", "base/c.c"], callees, strict=True))
    )
    assert done.returncode == 1
    assert "a cycle of 3 files" in done.stderr
    assert "base/b.c: calls c in base/c.c" in done.stderr


def test_a_source_without_its_object_fails(tmp_path):
    write(tmp_path / "base/a.c", "")
    done = check(tmp_path, "--objects", ".", "base/a.c")
    assert done.returncode == 1
    assert "base/a.c.o" in done.stderr


@pytest.mark.parametrize(("second", "status"), [("base/b.h", 1), ("base/inner/b.h", 0)])
def test_only_a_folders_own_files_count_towards_its_size(tmp_path, second, status):
    for name in ["base/a.c", second]:
        write(tmp_path / name, "\n" * 3000)
    done = check(tmp_path, "base/a.c", second)
    assert done.returncode == status
    assert ("base/ has 6000 lines" in done.stderr) == bool(status)
