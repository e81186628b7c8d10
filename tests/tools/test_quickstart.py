"""tools/quickstart, from an unbuilt copy of the sources whose path has spaces in it."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = pytest.mark.unsanitized

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    copy = tmp_path_factory.mktemp("quickstart") / "my checkout"
    for folder in ["backends", "base", "catalog", "cmake", "engine", "tools"]:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "CMakeLists.txt", copy)
    return copy


def quickstart(checkout, cwd, *arguments, status=0):
    command = [checkout / "tools/quickstart", *arguments]
    env = os.environ | {"CCACHE_BASEDIR": str(checkout)}  # for where ccache is in use, as in CI
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def losses(section):
    return {int(s): float(v) for s, v in re.findall(r"step +(\d+) +val_loss (\S+)", section)}


@pytest.mark.parametrize("attempt", ["first", "again"])
def test_a_killed_job_resumes_to_the_bits_of_an_unbroken_one(checkout, tmp_path, attempt):
    output = quickstart(checkout, tmp_path).stdout
    unbroken, killed, resumed = filter(None, map(losses, output.split("\n== ")))
    assert unbroken[2000] < unbroken[0] / 50
    assert max(killed) == 1000
    assert min(resumed) in (800, 1000)  # the last save may not have been durable yet
    assert killed | resumed == unbroken

    work = checkout / "build/quickstart"
    assert (work / "resumed.bin").read_bytes() == (work / "unbroken.bin").read_bytes() != b""
    listing = [checkout / "build/chunkpoint", "ls", work / "resumed", "surface", "--json"]
    kept = {row["step"] for row in json.loads(subprocess.check_output(listing))}
    assert kept == {1800, 2000, *sorted(unbroken, key=unbroken.get)[:3]}
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["my model/model.safetensors", "my model"])
def test_a_model_is_imported_and_the_saving_is_what_the_disk_shows(checkout, tmp_path, source):
    weight = np.random.default_rng(0).standard_normal((2000, 2000), np.float32)
    (tmp_path / "my model").mkdir()
    save_file({"weight": weight}, tmp_path / "my model/model.safetensors")

    output = quickstart(checkout, tmp_path, source).stdout
    files = (checkout / "build/quickstart/imported").rglob("*")
    stored = sum(file.stat().st_size for file in files if file.is_file())
    assert stored < 0.9 * weight.nbytes
    assert f"16.0 MB is stored in {stored / 1e6:.1f} MB" in output
    saving = float(re.search(r"([\d.]+)% less", output)[1])
    assert saving == pytest.approx(100 - 100 * stored / weight.nbytes, abs=0.1)


def test_a_missing_model_is_named_before_anything_is_built(checkout, tmp_path):
    done = quickstart(checkout, tmp_path, "absent.safetensors", status=1)
    assert "absent.safetensors: no such file or folder" in done.stderr
    assert done.stdout == ""
