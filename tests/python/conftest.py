"""Fixtures for the tests of the Python package."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]

collect_ignore = ["gpu"]  # they need a real card, and run when their folder is named


def pytest_collection_modifyitems(items):
    """The package loads the plain library, so a second pass would test the same code."""
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.unsanitized)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """The ranks' server inherits what collecting imported, and the files that capture output."""
    if ranks := sys.modules.get("gloo_ranks"):
        capture = session.config.pluginmanager.get_plugin("capturemanager")
        capture.resume_global_capture()
        ranks.start_server()
        capture.suspend_global_capture()


@pytest.fixture
def store(tmp_path):
    """The path of a store that does not exist yet."""
    return tmp_path / "store"


@pytest.fixture(params=["store", "s3_store"], ids=["disk", "s3"])
def any_store(request):
    """The same in a folder, and then in object storage."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(store):
    """An open run of that store, with no options."""
    import chunkpoint

    with chunkpoint.open(store, "run") as opened:
        yield opened


@pytest.fixture
def command():
    """Runs the `chunkpoint` command, which must succeed, and returns its output."""
    path = os.environ.get("CHUNKPOINT_CLI", ROOT / "build" / "chunkpoint")

    def call(*args):
        return subprocess.check_output([path, *map(str, args)], text=True, timeout=60)

    return call


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new interpreter that can import the package and these tests' helpers."""
    paths = os.pathsep.join([str(ROOT / "tools" / "python"), str(HERE)])

    def call(script, *args, status=0):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
            env={**os.environ, "PYTHONPATH": paths},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=180,
            check=False,
        )
        assert done.returncode == status, done.stderr
        return done

    return call
