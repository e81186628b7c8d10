"""The package as a guest in a process: its library, exits, forks, and life without PyTorch."""

import ctypes
import importlib
import pickle
import re
import subprocess
import traceback
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
import torch
from chunkpoint._engine import _library

ROOT = Path(__file__).resolve().parents[3]


def test_structs_and_constants_match_the_headers(tmp_path):
    checks = []
    for name, value in vars(_library).items():
        if isinstance(value, int) and name.isupper():
            checks.append(f"CKPT_{name} == {value}")
        if isinstance(value, type) and issubclass(value, ctypes.Structure) and name != "Sized":
            struct = "ckpt" + re.sub("([A-Z])", r"_\1", name).lower()
            checks.append(f"sizeof({struct}) == {ctypes.sizeof(value)}")
            for field, _ in value._fields_:
                place = getattr(value, field)
                checks.append(f"offsetof({struct}, {field}) == {place.offset}")
                checks.append(f"sizeof((({struct} *)0)->{field}) == {place.size}")
    assert len(checks) > 200
    source = tmp_path / "layout.c"
    lines = [f'_Static_assert({check}, "{check}");\n' for check in checks]
    source.write_text("#include <chunkpoint/bindings.h>\n" + "".join(lines))
    includes = [f"-I{ROOT / folder / 'include'}" for folder in ("base", "engine")]
    subprocess.run(["cc", "-std=c11", "-fsyntax-only", *includes, source], check=True)


def test_prototypes_have_as_many_arguments_as_the_headers():
    headers = "".join(path.read_text() for path in ROOT.glob("*/include/chunkpoint/*.h"))
    for name, (_, *arguments) in _library.PROTOTYPES.items():
        declared = re.search(rf"CKPT_API[^;(]*\b{name}\(([^)]*)\)", headers)[1].split(",")
        assert len([each for each in declared if each.strip() not in ("void", "...")]) == len(
            arguments
        ), name


def test_a_missing_library_says_what_to_do(python):
    done = python(
        "import os; os.environ['CHUNKPOINT_LIBRARY'] = './no.so'; import chunkpoint", status=1
    )
    assert "no.so" in done.stderr and "set CHUNKPOINT_LIBRARY" in done.stderr


def test_a_plug_in_is_imported_when_it_is_first_named(monkeypatch):
    importlib.import_module("chunkpoint.dcp")
    monkeypatch.delattr(chunkpoint, "dcp")
    assert chunkpoint.dcp.__name__ == "chunkpoint.dcp"
    assert not hasattr(chunkpoint, "keras")


def test_errors_go_by_their_public_names_and_can_be_sent_to_another_process():
    kinds = [getattr(chunkpoint, name) for name in chunkpoint.__all__ if name.endswith("Error")]
    assert len(kinds) > 10
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("why")))
        assert type(copy) is kind and isinstance(copy, chunkpoint.Error)
        assert traceback.format_exception_only(copy) == [f"chunkpoint.{kind.__name__}: why\n"]


def test_numpy_alone_is_enough(python, run, store):
    state = {"half": torch.tensor([1.5, -2]).bfloat16(), "rng": chunkpoint.RNG}
    run.save(1, state).wait()
    script = """
        import sys
        import numpy as np, chunkpoint
        assert "torch" not in sys.modules
        sys.modules["torch"] = None  # importing it now fails

        with chunkpoint.open(sys.argv[1], "run") as run:
            print(run.load()["half"].tolist())
            state = {"half": np.zeros(2, np.float16), "rng": chunkpoint.RNG}
            run.resume(state)
            run.save(2, state)
            print(run.load()["half"].tolist(), np.random.random())
    """
    assert python(script, store).stdout == f"[1.5, -2.0]\n[1.5, -2.0] {np.random.random()}\n"


LEAVES_A_SAVE_IN_FLIGHT = """
    import multiprocessing, sys
    import numpy as np, chunkpoint

    def job():
        global run
        run = chunkpoint.open(sys.argv[1], "run", on_commit=lambda _: print("told", flush=True))
        run.save(1, {"weights": np.random.default_rng(0).random(4 << 20)})
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("job()", 0),
        ("job(); 1 / 0", 1),
        ("job(); del run", 0),
        ("multiprocessing.get_context('fork').Process(target=job).start()", 0),
    ],
)
def test_exit_finishes_the_save_in_flight(python, run, store, ending, status):
    done = python(f"{LEAVES_A_SAVE_IN_FLIGHT}\n    {ending}", store, status=status)
    assert done.stdout == "told\n"
    assert run.load()["weights"].shape == (4 << 20,)


@pytest.mark.parametrize("ending", ["run = job()", "job()", "child('fork')", "child('spawn')"])
def test_a_failure_that_nobody_waited_for_fails_the_process(python, tmp_path, ending):
    (tmp_path / "careless.py").write_text(
        "import chunkpoint\n"
        "def job():\n"
        "    run = chunkpoint.open('store', min_free=1 << 60)\n"
        "    run.save(1, {'a': 1})\n"
        "    print('trained')\n"
        "    return run\n"
    )
    script = f"""
        import atexit, multiprocessing, sys
        atexit.register(print, "cleaned up")
        from careless import job

        def child(method):
            process = multiprocessing.get_context(method).Process(target=job)
            process.start()
            process.join()
            sys.exit(process.exitcode)

        {ending}
    """
    done = python(script, status=1)
    assert "NoSpaceError" in done.stderr
    assert done.stdout.startswith("trained\n") and done.stdout.endswith("cleaned up\n")


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_are_harmless(run):
    state = {"weights": np.random.default_rng(0).random(2 << 20)}
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for step in (1, 2):
        run.save(step, state)
        assert sum(loader) == 6
    assert np.array_equal(run.load(2)["weights"], state["weights"])


def test_a_forked_child_cannot_use_or_close_the_run(python, store):
    script = """
        import os, sys, numpy as np, chunkpoint
        with chunkpoint.open(sys.argv[1]) as run:
            save = run.save(1, {"weights": np.ones(4 << 20)})
            if os.fork() == 0:
                try:
                    run.save(2, {})
                except chunkpoint.Error as error:
                    print(error, flush=True)
                sys.exit()
            assert os.wait()[1] == 0
            print(save.wait().step, len(run.checkpoints()))
    """
    done = python(script, store)
    assert re.fullmatch(r"the run belongs to the parent.*\n1 1\n", done.stdout) and not done.stderr
