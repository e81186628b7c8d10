"""The check that includes point down, on small trees made for it."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.unsanitized

CHECK = Path(__file__).parents[2] / ".ci/check_includes.py"
HEADERS = [
    "base/map.h",
    "engine/include/chunkpoint/chunkpoint.h",
    "engine/log/log.h",
    "tools/cli/cli.h",
]


@pytest.mark.parametrize(
    ("source", "include", "objection"),
    [
        ("engine/ops/a.c", '"engine/log/log.h"', None),
        ("engine/model/a.c", "<chunkpoint/chunkpoint.h>", None),
        ("base/a.c", "<stdio.h>", None),
        ("tools/cli/a.c", '"cli.h"', None),
        ("tests/base/a.c", '"engine/log/log.h"', None),
        ("engine/chunk/a.c", '"engine/log/log.h"', "engine/log/ is above engine/chunk/"),
        ("engine/chunk/a.c", '"../log/log.h"', "engine/log/ is above engine/chunk/"),
        ("catalog/a.c", "<chunkpoint/chunkpoint.h>", "engine/include/ is above catalog/"),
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
    command = [sys.executable, CHECK, source]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == (1 if objection else 0)
    assert (objection or "") in done.stderr
