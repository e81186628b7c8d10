"""The bundle for a machine with a GPU, as far as it can be tried after a move and without one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("CHUNKPOINT_CLI", ROOT / "build" / "chunkpoint")).parent
GLIBC = re.compile(r"ld-linux.*|lib(c|m|dl|rt|pthread|resolv|anl|util)\.so.*")

pytestmark = pytest.mark.unsanitized

# Python's own libraries are loaded both before and after the bundle's.
USE_THE_PACKAGE = """
import chunkpoint, numpy, sys
import hashlib, pyexpat, sqlite3, ssl, zlib

with chunkpoint.open(sys.argv[1], "run") as run:
    run.save(1, {"w": numpy.arange(5)})
assert ssl.create_default_context() and sqlite3.connect(":memory:").execute("select 1").fetchall()
print(open("/proc/self/maps").read())

import bench.sections.gpu, pytest
sys.exit(pytest.main(["--collect-only", "-o", "addopts=", "-p", "no:xdist", sys.argv[2]]))
"""


def call(*argv, status=0, **variables):
    env = {"PATH": os.environ["PATH"], "CHUNKPOINT_PYTHON": sys.executable, **variables}
    done = subprocess.run(
        argv, env=env, cwd="/", capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif(not (BUILD / "chunkpoint_card_tests").exists(), reason="no CUDA toolkit")
def test_the_bundle_is_small_and_whole_and_works_after_a_move(tmp_path):
    call("bash", ROOT / "tools/gpu-bundle", "--from", BUILD, tmp_path / "made")
    bundle = (tmp_path / "made").rename(tmp_path / "moved here")
    files = [path for path in bundle.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 64 << 20
    assert all(bundle in path.resolve().parents for path in bundle.rglob("*"))
    nvidia = [path for path in files if re.search("nccl|cudart", path.name)]
    assert {path.parent.name for path in nvidia} == {"gpu-doubles"}

    programs = [path for path in (bundle / "build").iterdir() if path.is_file()]
    needs = call("ldd", *programs, LD_LIBRARY_PATH=str(bundle / "build/gpu-doubles"))
    assert "not found" not in needs
    found = [Path(path) for path in re.findall(r"=> (.*) \(0x", needs)]
    outside = {path.name for path in found if bundle not in path.resolve().parents}
    assert "libc.so.6" in outside
    assert [name for name in outside if not GLIBC.fullmatch(name)] == []

    some = "@(ordering|gathers)/@(work_before*|over_a_communicator*|the_window*)"
    output = call(bundle / "run", "doubles", "--filter", some)
    assert re.findall(r"Passing: (\d+)", output) == ["2", "1"]
    assert "these parts failed" in call(bundle / "run", "doubles", "--filter", "no/such", status=1)

    store = tmp_path / "store"
    paths = f"{bundle}/tools:{bundle}/tools/python"
    tests = bundle / "tests/python/gpu"
    maps = call(sys.executable, "-c", USE_THE_PACKAGE, store, tests, PYTHONPATH=paths)
    assert f"{bundle}/build/libchunkpoint.so" in maps
    assert f"{bundle}/lib/libbundled-crypto" in maps
    call(bundle / "build/chunkpoint", "verify", store)

    output = call(bundle / "run", status=1, CUDA_VISIBLE_DEVICES="")
    assert "Passing: 3" in output
    assert "PyTorch sees no GPU" in output
