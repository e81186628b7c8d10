"""Checks that includes point down, in the C files named on the command line."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each may include itself and those after it.
LAYERS = [
    "engine/exchange/",
    "engine/ops/",
    "engine/pipeline/",
    "engine/gpu/",
    "engine/formats/",
    "engine/log/",
    "engine/chunk/",
    "engine/model/",
    "engine/include/",
    "catalog/",
    "backends/",
    "base/",
]
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+?)[>"]')


def layer(path: str) -> int | None:
    return next((i for i, folder in enumerate(LAYERS) if path.startswith(folder)), None)


def resolve(source: str, name: str, quoted: bool) -> str | None:
    """The project's file that an include names, or None for a system header."""
    folders = [Path(source).parent] * quoted + [Path(), *Path().glob("*/include")]
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    return found.resolve().relative_to(Path.cwd()).as_posix() if found else None


def objection(source: str, target: str) -> str | None:
    public = "/include/chunkpoint/" in target
    if source.startswith("tests/"):
        return None
    if source.startswith("tools/"):
        own = Path(target).parts[:2] == Path(source).parts[:2]
        return None if public or own else "a tool may use only the public API and its own files"
    if "/include/chunkpoint/" in source and not public:
        return "a public header may include only public headers"
    upper, lower = layer(source), layer(target)
    if upper is None or lower is None:
        return f"{source if upper is None else target} belongs to no layer"
    return None if upper <= lower else f"{LAYERS[lower]} is above {LAYERS[upper]}"


def problems(source: str) -> Iterator[str]:
    for number, line in enumerate(Path(source).read_text("utf-8").splitlines(), 1):
        match = INCLUDE.match(line)
        target = match and resolve(source, match[2], quoted=match[1] == '"')
        if target and (reason := objection(source, target)):
            yield f"{source}:{number}: includes {target}: {reason}"


if __name__ == "__main__":
    found = [problem for source in sys.argv[1:] for problem in problems(source)]
    sys.exit("\n".join(found) or None)
