"""Saves, loads and syncs against a MinIO on loopback, which shares this machine's cores and disk"""

import os
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from .. import disk, peers
from ..engine import Tensors
from ..harness import Bench, Result, fastest, ratio, timed
from ..relay import Relay, relay
from ..states import FP32, State, change, clone, size_of
from .memory import peak_mib, write_large_file

TOOLS = Path(__file__).resolve().parents[2]
OURS, RELAYED, DELAYED = "chunkpoint", "chunkpoint, relayed", "chunkpoint, 30 ms added"
# Larger parts, more of them at once and no pass over the file beforehand: faster than its defaults.
RCLONE_FLAGS = ["--s3-chunk-size=32M", "--s3-upload-concurrency=8", "--s3-disable-checksum"]

Copy = Callable[[str | Path, str | Path], object]


@dataclass
class Server:
    endpoint: str
    bucket: str
    folder: Path  # the bucket's

    @contextmanager
    def place(self) -> Iterator[str]:
        """A fresh address. Its files are removed directly, as MinIO would keep them for minutes."""
        name = uuid.uuid4().hex
        yield f"s3://{self.bucket}/{name}"
        disk.remove(self.folder / name)


@contextmanager
def minio(folder: Path) -> Iterator[Server | None]:
    """Starts a server, and meanwhile replaces the user's AWS and rclone settings with its own."""
    hold = "env | grep ^CHUNKPOINT_TEST_S3_ | cut -d_ -f4-; echo; exec cat"
    command = ["env", f"TMPDIR={folder}", str(TOOLS / "with-minio"), "sh", "-c", hold]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        lines = takewhile(bool, (line.decode().strip() for line in holder.stdout or ()))
        found = dict(line.split("=", 1) for line in lines)
        if not found.get("ENDPOINT"):
            yield None
            return
        settings = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RCLONE_"))}
        settings |= {
            "AWS_ENDPOINT_URL": found["ENDPOINT"],
            "AWS_ACCESS_KEY_ID": found["ACCESS_KEY"],
            "AWS_SECRET_ACCESS_KEY": found["SECRET_KEY"],
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "RCLONE_CONFIG": os.devnull,
            "RCLONE_CONFIG_S3_TYPE": "s3",
            "RCLONE_CONFIG_S3_PROVIDER": "Minio",
            "RCLONE_CONFIG_S3_ENV_AUTH": "true",
            "RCLONE_CONFIG_S3_ENDPOINT": found["ENDPOINT"],
            "XDG_CACHE_HOME": str(folder / "cache"),
            "no_proxy": "127.0.0.1",
        }
        with patch.dict(os.environ, settings, clear=True):
            yield Server(
                found["ENDPOINT"], found["BUCKET"], next(folder.glob("*/data")) / found["BUCKET"]
            )


def find_copiers() -> dict[str, Copy]:
    """rclone, installed if need be, and the AWS command line if it is on PATH."""
    ask = ["bash", "-c", 'source "$0" && conda_program rclone rclone', str(TOOLS / "setup.sh")]
    rclone = subprocess.run(ask, stdout=subprocess.PIPE, text=True, check=False).stdout.strip()
    copiers: dict[str, Copy] = {}
    if rclone:
        copiers["safetensors + rclone"] = lambda *ends: subprocess.check_call(
            [rclone, "copyto", *RCLONE_FLAGS, *(str(end).replace("s3://", "s3:") for end in ends)]
        )
    if aws := shutil.which("aws"):
        copiers["safetensors + aws s3 cp"] = lambda *ends: subprocess.check_call(
            [aws, "s3", "cp", "--only-show-errors", *ends]
        )
    return copiers


def peer_save(copy: Copy, state: State, file: Path, address: str) -> None:
    save_file(state, file)
    copy(file, f"{address}/{file.name}")


def peer_load(copy: Copy, into: State, file: Path, address: str) -> None:
    copy(f"{address}/{file.name}", file)
    peers.copy(load_file(file), into)


def through(endpoint: str, work: Callable[[str], None], address: str) -> None:
    with patch.dict(os.environ, AWS_ENDPOINT_URL=endpoint):
        work(address)


def measure_speed(
    bench: Bench, server: Server, copiers: dict[str, Copy], routes: dict[str, str], file: Path
) -> Iterator[Result]:
    """Every trial of ours runs from opening the store to closing it."""
    state = bench.states[FP32]
    into = clone(state)
    save_ours = partial(bench.engine.save, state)
    load_ours = partial(bench.engine.load, into=into)
    saves = {name: partial(through, endpoint, save_ours) for name, endpoint in routes.items()}
    loads = {name: partial(through, endpoint, load_ours) for name, endpoint in routes.items()}
    saves |= {name: partial(peer_save, copy, state, file) for name, copy in copiers.items()}
    loads |= {name: partial(peer_load, copy, into, file) for name, copy in copiers.items()}
    load_times: dict[str, list[float]] = {name: [] for name in loads}

    def trial(name: str) -> float:
        for tensor in into.values():
            tensor.fill_(-1)
        with server.place() as address:
            seconds = timed(saves[name], address)
            file.unlink(missing_ok=True)
            load_times[name].append(timed(loads[name], address))
            file.unlink(missing_ok=True)
        if not all(torch.equal(into[key], state[key]) for key in state):
            raise RuntimeError(f"{name} did not load what it saved")
        return seconds

    save_times = bench.race({name: partial(trial, name) for name in saves})
    for kind, times, target in [("save", save_times, 1.3), ("load", load_times, 1)]:
        peer = fastest(times, copiers)
        yield ratio(f"{kind}, speed over the fastest peer", times, peer, OURS, at_least=target)
        for name in copiers:
            yield ratio(f"{kind}, speed over {name}", times, name, OURS)
        yield ratio(f"{kind}, speed kept through the relay", times, OURS, RELAYED)
        yield ratio(f"{kind}, speed kept with 30 ms added", times, RELAYED, DELAYED, at_least=0.8)


def measure_sync(bench: Bench, server: Server, counter: Relay, store: Path) -> Result:
    tensors = Tensors(clone(bench.states[FP32]))
    with server.place() as address, bench.engine.open(store) as run:
        run.save(tensors)
        bench.engine.command("sync", store, address)
        change(tensors.state, 0.01)
        run.save(tensors)
        counter.sent = 0
        with patch.dict(os.environ, AWS_ENDPOINT_URL=counter.endpoint):
            bench.engine.command("sync", store, address)
    share = 100 * counter.sent / size_of(tensors.state)
    return Result("sync, 99% unchanged, sent with all headers", share, "%", at_most=1.5)


def measure_memory(bench: Bench, server: Server, file: Path) -> Iterator[Result]:
    write_large_file(bench.states[FP32], file)
    size = f"{file.stat().st_size / 1e9:.1f} GB"
    peak = partial(peak_mib, file.with_name("peak"), bench.engine.program)
    with server.place() as address:
        used = peak("import", file, address, "large@0")
        yield Result(f"peak memory, import of {size} to S3", used, "MiB", at_most=1024)
        file.unlink()
        used = peak("export", address, "large@0", file)
        yield Result(f"peak memory, export of {size} from S3", used, "MiB", at_most=1024)


def measure(bench: Bench) -> Iterator[Result]:
    copiers, _ = find_copiers(), bench.states  # both need the user's own cache folder
    with bench.folder() as folder, minio(folder) as server:
        if not server or not copiers:
            print("  Skipped: it needs MinIO, and rclone or aws, on PATH or from conda-forge.")
            return
        file = folder / "state.safetensors"
        with relay(server.endpoint, 0) as direct, relay(server.endpoint, 0.03) as slow:
            routes = {OURS: server.endpoint, RELAYED: direct.endpoint, DELAYED: slow.endpoint}
            yield from measure_speed(bench, server, copiers, routes, file)
            yield measure_sync(bench, server, direct, folder / "store")
        yield from measure_memory(bench, server, file)
