"""Peak resident memory of the command, on a file of three different training states"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict_saver import save

from ..harness import Bench, Result
from ..states import FP32, State, change, clone


def peak_mib(report: Path, *command: str | Path) -> float:
    # A direct child of ours would start with this process's gigabytes as its peak.
    timer: list[str | Path] = ["time", "--format=%M", "--output", report]
    subprocess.run([*timer, *command], check=True, stdout=subprocess.DEVNULL)
    return int(report.read_text()) / 1024


def large_state(state: State) -> State:
    tensors: State = {}
    for copy in range(3):
        state = clone(state)
        change(state)
        tensors |= {f"{copy}.{name}": tensor for name, tensor in state.items()}
    return tensors


def write_large_file(state: State, path: Path) -> None:
    save_file(large_state(state), path)


def measure_pickled(bench: Bench, kind: str, write: Callable[[State, Path], object]) -> Result:
    """GNU time gives the peak of the command or of its child, Python, whichever is higher."""
    with bench.folder() as folder:
        tensors, source = large_state(bench.states[FP32]), folder / "large.pt"
        write(tensors, source)
        sizes = [tensor.nbytes for tensor in tensors.values()]
        del tensors
        importing: list[str | Path] = [
            bench.engine.program,
            "import",
            source,
            folder / "store",
            "large@0",
        ]
        peak = peak_mib(folder / "peak", "env", f"CHUNKPOINT_PYTHON={sys.executable}", *importing)
    name = f"import of {sum(sizes) / 1e9:.1f} GB as {kind}, less its largest tensor"
    return Result(name, peak - max(sizes) / 2**20, "MiB", at_most=1024)


def write_dcp(tensors: State, path: Path) -> None:
    save(tensors, checkpoint_id=path, no_dist=True)


def measure(bench: Bench) -> Iterator[Result]:
    with bench.folder() as folder:
        file, store = folder / "large.safetensors", folder / "store"
        write_large_file(bench.states[FP32], file)
        size = f"{file.stat().st_size / 1e9:.1f} GB"
        peak = peak_mib(folder / "peak", bench.engine.program, "import", file, store, "large@0")
        yield Result(f"import of {size}", peak, "MiB", at_most=512)
        file.unlink()
        peak = peak_mib(folder / "peak", bench.engine.program, "export", store, "large@0", file)
        yield Result(f"export of {size}", peak, "MiB", at_most=512)
    yield measure_pickled(bench, ".pt", torch.save)
    yield measure_pickled(bench, "DCP", write_dcp)
