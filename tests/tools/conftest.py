"""Fixtures for tests that drive the real `chunkpoint` command."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]


def refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


class Command:
    """Runs the command. Extra keywords go to `subprocess`; `env` adds to the environment."""

    def __init__(self, path, cache):
        self.path = path
        self.cache = cache

    def _spawn_arguments(self, args, options):
        # Only the command gets the scratch cache: the tests' own libraries keep theirs.
        env = {"XDG_CACHE_HOME": str(self.cache), "AWS_EC2_METADATA_DISABLED": "true"}
        options["env"] = {**os.environ, **env, **options.get("env", {})}
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "encoding": "utf-8",
        }
        words = [arg if isinstance(arg, bytes) else str(arg) for arg in args]
        return [str(self.path), *words], {**defaults, **options}

    def start(self, *args, **options):
        """Starts the command and returns its `Popen`."""
        argv, options = self._spawn_arguments(args, options)
        return subprocess.Popen(argv, **options)

    def __call__(self, *args, status=0, timeout=120, **options):
        """Returns the finished process, which must have `status` unless that is None."""
        argv, options = self._spawn_arguments(args, options)
        done = subprocess.run(argv, timeout=timeout, check=False, **options)
        assert status in (None, done.returncode), (argv, done.returncode, done.stderr)
        return done

    def json(self, *args, **options):
        """Adds --json and returns the output, which must be strict JSON."""
        return json.loads(self(*args, "--json", **options).stdout, parse_constant=refuse_constant)

    def fails(self, *args, status=1, **options):
        """Returns the one line, warnings aside, that a failure must put on standard error."""
        lines = self(*args, status=status, **options).stderr.splitlines()
        errors = [line for line in lines if not line.startswith("chunkpoint: warning: ")]
        assert len(errors) == 1 and errors[0].startswith("chunkpoint: "), lines
        return errors[0]


@pytest.fixture(scope="session")
def cli_path():
    path = Path(os.environ.get("CHUNKPOINT_CLI", ROOT / "build" / "chunkpoint")).resolve()
    assert path.is_file(), f"{path} is not built; run tests/run or set CHUNKPOINT_CLI"
    return path


@pytest.fixture
def cli(cli_path, tmp_path_factory):
    return Command(cli_path, tmp_path_factory.mktemp("cache"))


@pytest.fixture
def store(tmp_path):
    """The path of a store that does not exist yet."""
    return tmp_path / "store"


@pytest.fixture
def make_safetensors(tmp_path):
    """Writes a safetensors file and returns its path.

    Without `tensors` it is a small model whose `embed.weight` is the same for every seed.
    """

    def make(tensors=None, *, seed=0, name=None, metadata=None):
        if tensors is None:
            frozen, trained = np.random.default_rng(0), np.random.default_rng([1, seed])
            tensors = {
                "embed.weight": frozen.standard_normal((256, 64), dtype=np.float32),
                "head.weight": trained.standard_normal((64, 64), dtype=np.float32),
                "head.bias": trained.standard_normal(64, dtype=np.float32),
            }
        path = tmp_path / (name or f"model-{seed}.safetensors")
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, metadata=metadata)
        return path

    return make


@pytest.fixture
def add(cli, store, make_safetensors):
    """Imports the small model, seeded by the step, into `store`; returns the --json result."""

    def add(address, *flags, **metrics):
        source = make_safetensors(seed=int(address.rpartition("@")[2]))
        pairs = [f"--metric={name}={value}" for name, value in metrics.items()]
        return cli.json("import", source, store, address, *flags, *pairs)

    return add


@pytest.fixture
def mpi_shards(cli):
    """Runs the MPI example under MPICH, on loopback and shared memory only."""
    program = cli.path.parent / "examples" / "mpi_shards"
    assert program.is_file(), f"{program} is not built; install MPICH, as tests/run does"
    mpiexec = Command("mpiexec.mpich", cli.cache)
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    env = {"UCX_TLS": "self,posix", "FI_PROVIDER": "shm", "HWLOC_COMPONENTS": "-gl"}

    def run(ranks, *args, **options):
        return mpiexec(*local, "-n", ranks, program, *args, env=env, **options)

    return run
