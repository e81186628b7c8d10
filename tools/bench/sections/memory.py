"""Peak resident memory of the command, on a file of three different training states"""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import save_file

from ..harness import Bench, Result
from ..states import FP32, State, change, clone


def peak_mib(report: Path, *command: str | Path) -> float:
    # A direct child of ours would start with this process's gigabytes as its peak.
    timer: list[str | Path] = ["time", "--format=%M", "--output", report]
    subprocess.run([*timer, *command], check=True, stdout=subprocess.DEVNULL)
    return int(report.read_text()) / 1024


def write_large_file(state: State, path: Path) -> None:
    tensors: State = {}
    for copy in range(3):
        state = clone(state)
        change(state)
        tensors |= {f"{copy}.{name}": tensor for name, tensor in state.items()}
    save_file(tensors, path)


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
