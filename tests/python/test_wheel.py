"""pip builds a wheel from a git URL, and it works in an environment that has only NumPy."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
BUILD = [*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation"]

SAVE_AND_LOAD = """
import importlib.util, numpy, chunkpoint
assert importlib.util.find_spec("torch") is None
with chunkpoint.open("store", run="demo") as run:
    run.save(7, {"weights": numpy.arange(6.0), "rng": chunkpoint.RNG}, metrics={"loss": 0.5})
    run.wait()
    print(run.load()["weights"].sum())
print(open("/proc/self/maps").read())
"""


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree, so that what is not yet committed is tested too."""
    repository = tmp_path_factory.mktemp("source") / "chunkpoint.git"
    output("git", "init", "--bare", repository)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    output(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    output(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=ROOT)
    return f"git+file://{repository}"


@pytest.fixture(scope="module")
def wheel(git_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output(*BUILD, git_url, cwd=folder)
    [built] = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """With no index to ask, the install fails if the wheel needs more than NumPy."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder)
    [packages] = folder.glob("lib/python*/site-packages")
    numpy = distribution("numpy")
    for name in {file.parts[0] for file in numpy.files} - {".."}:
        (packages / name).symlink_to(numpy.locate_file(name))
    output(*PIP, "--isolated", "--python", folder / "bin/python", "install", "--no-index", wheel)
    return folder


def test_the_wheel_serves_every_python_and_bundles_no_other_library(wheel):
    """It has the GPU module wherever the checkout's own build does."""
    module = {path.name for path in ROOT.glob("build/libchunkpoint-gpu.so")}
    assert "-py3-none-linux_" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    others = {name.split("/", 1)[1] for name in names if not name.endswith(".py")}
    others -= {"METADATA", "RECORD", "WHEEL", "entry_points.txt"}
    assert {name for name in others if not name.startswith("licenses/")} == {
        "libchunkpoint.so",
        *module,
        "py.typed",
        "chunkpoint",
    }


def test_the_package_and_the_command_work_outside_the_checkout(wheel, environment, tmp_path):
    clean = {"cwd": tmp_path, "env": {"PATH": str(environment / "bin"), "HOME": str(tmp_path)}}
    total, mapped = output("python", "-c", SAVE_AND_LOAD, **clean).split("\n", 1)
    assert total == "15.0"
    [library] = {line.split()[-1] for line in mapped.splitlines() if "libchunkpoint" in line}
    assert Path(library).is_relative_to(environment)
    assert '"loss"' in output("chunkpoint", "ls", "store", "--json", **clean)
    assert wheel.name.split("-")[1] in output("chunkpoint", "--version", **clean)


def test_the_command_finds_its_python_wherever_pip_puts_it(environment, tmp_path):
    """As with --user, there is no interpreter beside it. Nor is there one on PATH."""
    command = shutil.copy(environment / "bin/chunkpoint", tmp_path)
    clean = {"cwd": tmp_path, "env": {"PATH": str(tmp_path), "HOME": str(tmp_path)}}
    output(environment / "bin/python", "-c", SAVE_AND_LOAD, **clean)
    export = [command, "export", "store", "demo@7", "state.pt"]
    done = subprocess.run(export, capture_output=True, text=True, check=False, **clean)
    assert f"{environment}/bin/python says \"No module named 'torch'\"" in done.stderr


def test_the_package_works_in_a_python_without_ssl_and_sqlite(environment, tmp_path):
    hide = "import sys; sys.modules['_ssl'] = sys.modules['_sqlite3'] = None"
    command = [environment / "bin/python", "-I", "-c", hide + SAVE_AND_LOAD]
    assert output(*command, cwd=tmp_path).startswith("15.0\n")


def test_missing_development_files_are_named_with_their_packages(git_url, tmp_path):
    for module in ("libcrypto", "libxxhash", "sqlite3", "jansson", "expat"):
        shutil.copy(output("pkg-config", "--path", module).strip(), tmp_path)
    hidden = {**os.environ, "PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    options = {"cwd": tmp_path, "env": hidden, "capture_output": True, "text": True}
    done = subprocess.run([*BUILD, git_url], check=False, **options)
    assert done.returncode != 0
    assert "apt-get install libzstd-dev libcurl4-openssl-dev\n" in done.stderr
