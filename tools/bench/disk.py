"""Folders on the disk under test, and the page cache in front of it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size(folder: Path) -> int:
    total = 0
    for path in files(folder):
        with suppress(FileNotFoundError):  # a draft of the catalog, which is written meanwhile
            total += path.stat().st_size
    return total


def make_durable(folder: Path) -> None:
    for path in [*files(folder), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def remove(folder: Path) -> None:
    """Waits for the discards too, which would otherwise slow whoever comes next."""
    shutil.rmtree(folder)
    os.sync()


def evict(folder: Path) -> None:
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def preload(folder: Path) -> None:
    block = bytearray(1 << 22)
    for path in files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def bytes_read() -> int:
    """What this process has fetched from storage, as opposed to the page cache."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])
