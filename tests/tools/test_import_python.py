"""The command's way to PyTorch's formats: through the Python package, in a child process."""

import json
import os
import pickle
import signal
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from model_files import tensors_in, values, write

SOME_PICKLE = pickle.dumps({})


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("CHUNKPOINT_PYTHON", sys.executable)


@pytest.mark.unsanitized
def test_a_file_is_imported_like_any_other(cli, store, tmp_path):
    import torch

    torch.save({"w": torch.ones(3), "rate": np.float64(2)}, tmp_path / "a=b $c.pt")
    write(tmp_path / "torch.py", "raise SystemExit('the current folder was on the path')")
    flags = ["--metric=a=b=nan", "--metric=x=0.1", "--tag=é", "--meta=[1]", "--allow-pickle"]
    made = cli.json("import", "a=b $c.pt", store, "r@7", *flags, cwd=tmp_path)
    assert made["metrics"] == {"a=b": "NaN", "x": 0.1}
    assert (made["step"], made["tags"], made["metadata"]) == (7, ["é"], [1])
    assert made["written_bytes"] > 0
    cli("export", store, "r", tmp_path / "out.safetensors")
    assert tensors_in(tmp_path / "out.safetensors")["w"][2] == np.ones(3, np.float32).tobytes()


@pytest.mark.unsanitized
def test_a_run_may_mix_formats_and_names_what_it_refuses(cli, store, tmp_path):
    import torch

    write(tmp_path / "out/checkpoint-1/model.safetensors", {"w": values(1)})
    for step, state in ((2, {"w": print}), (3, {"w": torch.ones(3)})):
        torch.save(state, write(tmp_path / f"out/checkpoint-{step}/pytorch_model.bin", ""))
    done = cli("import", tmp_path / "out", store, "r", "--json", status=1)
    folders = json.loads(done.stdout)["folders"]
    assert [each["action"] for each in folders] == ["imported", "skipped", "imported"]
    warning, error = done.stderr.splitlines()
    assert "checkpoint-2: " in warning and "run print" in warning and "--allow-pickle" in warning
    assert "skipped 1 of the 3 folders" in error


def test_without_the_package_it_says_how_to_get_it(cli, store, tmp_path):
    source = write(tmp_path / "last.pt", SOME_PICKLE)
    venv.create(tmp_path / "bare", symlinks=True)
    for python, why in (("absent", "cannot be started"), ("bare/bin/python", "No module named")):
        env = {"CHUNKPOINT_PYTHON": str(tmp_path / python)}
        message = cli.fails("import", source, store, "r@1", env=env)
        assert why in message and "pip install" in message and "--raw" in message
    assert not store.exists()
    cli("import", source, store, "r@1", "--raw", env=env)


def with_torch_as(script, folder):
    """The settings under which importing torch runs this script."""
    return {"PYTHONPATH": str(write(folder / "path/torch.py", script).parent)}


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import absent", "needs Chunkpoint's Python package and PyTorch"),
        ("print('chatter', flush=True); import os; os.kill(os.getpid(), 9)", "Killed"),
    ],
)
def test_a_child_that_cannot_answer_is_reported(cli, store, tmp_path, script, words):
    source, env = write(tmp_path / "last.pt", SOME_PICKLE), with_torch_as(script, tmp_path)
    done = cli("import", source, store, "r@1", "--json", env=env, status=1)
    assert words in done.stderr and done.stdout == ""


@pytest.mark.unsanitized
@pytest.mark.parametrize("whole_group", [False, True])
def test_ctrl_c_stops_the_child_too(cli, store, tmp_path, whole_group):
    source = write(tmp_path / "last.pt", SOME_PICKLE)
    script = "import os, time\nprint(os.getpid(), flush=True)\nwhile True: time.sleep(0.05)"
    options = {"env": with_torch_as(script, tmp_path), "start_new_session": True}
    with cli.start("import", source, store, "r@1", **options) as process:
        child = int(process.stderr.readline())
        (os.killpg if whole_group else os.kill)(process.pid, signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("chunkpoint: interrupted\n", 1)
    assert not Path(f"/proc/{child}").exists()
