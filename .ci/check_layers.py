"""Checks the layout of the C files named on the command line.

Includes and calls point down and never into a single backend, no more than two files form a cycle
of calls, and no folder is too large. Calls are read from the library's object files, so those
through the public API count too.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

# Each may include and call itself and those after it.
LAYERS = [
    "engine/export/",
    "engine/import/",
    "engine/weights/",
    "engine/inspect/",
    "engine/load/",
    "engine/save/",
    "engine/run/",
    "engine/nodes/",
    "engine/repair/",
    "engine/mirror/",
    "engine/sync/",
    "engine/admin/",
    "engine/gather/",
    "engine/ranks/",
    "engine/store/",
    "engine/files/",
    "engine/formats/",
    "engine/pipeline/",
    "engine/gpu/",
    "engine/log/",
    "engine/state/",
    "engine/chunk/",
    "engine/manifest/",
    "engine/tensor/",
    "engine/object/",
    "engine/include/",
    "catalog/",
    "backends/",
    "base/",
]
GPU_MODULE = "engine/gpu/module/"  # a library of its own, reached through a table of functions
ONE_BACKEND = re.compile(r"backends/(?!include/)[^/]+/")
MOST_FOLDER_LINES = 5000
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+?)[>"]')

# For each file, the files that it calls, each with one of the symbols that it uses there.
Calls = dict[str, dict[str, str]]


def layer(path: str) -> int | None:
    return next((i for i, folder in enumerate(LAYERS) if path.startswith(folder)), None)


def resolve(source: str, name: str, quoted: bool) -> str | None:
    """The project's file that an include names, or None for a system header."""
    folders = [Path(source).parent] * quoted + [Path(), *Path().glob("*/include")]
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    return found.resolve().relative_to(Path.cwd()).as_posix() if found else None


def layer_objection(source: str, target: str) -> str | None:
    upper, lower = layer(source), layer(target)
    if upper is None or lower is None:
        return f"{source if upper is None else target} belongs to no layer"
    if ONE_BACKEND.match(target) and not source.startswith("backends/"):
        return "a backend is reached through backends/storage.h alone"
    return None if upper <= lower else f"{LAYERS[lower]} is above {LAYERS[upper]}"


def include_objection(source: str, target: str) -> str | None:
    public = "/include/chunkpoint/" in target
    if source.startswith("tests/"):
        return None
    if source.startswith("tools/"):
        own = Path(target).parts[:2] == Path(source).parts[:2]
        return None if public or own else "a tool may use only the public API and its own files"
    if "/include/chunkpoint/" in source and not public:
        return "a public header may include only public headers"
    return layer_objection(source, target)


def include_problems(source: str) -> Iterator[str]:
    for number, line in enumerate(Path(source).read_text("utf-8").splitlines(), 1):
        match = INCLUDE.match(line)
        target = match and resolve(source, match[2], quoted=match[1] == '"')
        if target and (reason := include_objection(source, target)):
            yield f"{source}:{number}: includes {target}: {reason}"


def size_problems(sources: list[str]) -> Iterator[str]:
    lines: Counter[Path] = Counter()
    for source in map(Path, sources):
        lines[source.parent] += source.read_bytes().count(b"\n")
    for folder, count in sorted(lines.items()):
        if count > MOST_FOLDER_LINES:
            yield f"{folder}/ has {count} lines, over {MOST_FOLDER_LINES}: split it by subject"


def symbols(object_file: Path, which: str) -> list[str]:
    command = ["nm", "--portability", "--extern-only", which, str(object_file)]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [line.split()[0] for line in listing.splitlines()]


def read_calls(sources: list[str], folder: Path) -> Calls:
    """Goes by the sources, since a build folder keeps the objects of files that have moved."""
    objects = {
        source: folder / f"{source}.o"
        for source in sorted(sources)
        if source.endswith(".c") and not source.startswith(("tests/", "tools/", GPU_MODULE))
    }
    if missing := [str(path) for path in objects.values() if not path.is_file()]:
        sys.exit(f"build the library first; these are missing: {' '.join(missing)}")
    owner = {
        name: source for source, path in objects.items() for name in symbols(path, "--defined-only")
    }
    return {
        source: {owner[name]: name for name in symbols(path, "--undefined-only") if name in owner}
        for source, path in objects.items()
    }


def call_problems(calls: Calls) -> Iterator[str]:
    for caller, callees in calls.items():
        for callee, symbol in callees.items():
            if reason := layer_objection(caller, callee):
                yield f"{caller}: calls {symbol} in {callee}: {reason}"


def reachable(calls: Calls, start: str) -> set[str]:
    found, waiting = {start}, deque([start])
    while waiting:
        new = calls[waiting.popleft()].keys() - found
        found |= new
        waiting.extend(new)
    return found


def cycle_problems(calls: Calls) -> Iterator[str]:
    """A cycle is a set of files that all reach each other, so two pairs that share one count."""
    reach = {source: reachable(calls, source) for source in calls}
    cycles = {tuple(sorted(b for b in reach[a] if a in reach[b])) for a in calls}
    for cycle in sorted(cycle for cycle in cycles if len(cycle) > 2):
        yield f"a cycle of {len(cycle)} files:"
        for caller in cycle:
            for callee, symbol in calls[caller].items():
                if callee in cycle:
                    yield f"  {caller}: calls {symbol} in {callee}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=Path, help="check calls too, in OBJECTS/SOURCE.o")
    parser.add_argument("sources", nargs="+")
    arguments = parser.parse_args()
    found = [problem for source in arguments.sources for problem in include_problems(source)]
    found += size_problems(arguments.sources)
    if arguments.objects:
        calls = read_calls(arguments.sources, arguments.objects)
        found += [*call_problems(calls), *cycle_problems(calls)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
