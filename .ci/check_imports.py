"""Checks the layout of the Python package whose folder is named on the command line.

Imports point down between its folders, no modules import each other in a cycle, and no folder is
too large. The adapters import only the package's public names. An import for annotations alone
must point down too, but makes no cycle.
"""

import ast
import graphlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

# Each may import itself and those after it. "" is the modules at the top, other than _errors.
LAYERS = [
    "",
    "_adapters",
    "_run",
    "_formats",
    "_save",
    "_load",
    "_models",
    "_state",
    "_ranks",
    "_engine",
    "_errors",
]
MOST_FOLDER_LINES = 5000
ADAPTERS = ["accelerate.py", "deepspeed.py", "jax.py", "megatron.py", "torchtitan.py"]


def layer(module: Path) -> str:
    first = module.parts[0].removesuffix(".py")
    return first if len(module.parts) > 1 or first in LAYERS else ""


def imports(package: Path, module: Path) -> Iterator[tuple[int, Path, bool]]:
    """The line of each import of the package's own, its module, and whether it is ever run."""
    tree = ast.parse((package / module).read_text("utf-8"))
    guards = (n for n in ast.walk(tree) if isinstance(n, ast.If))
    typing = [n.body for n in guards if ast.unparse(n.test) == "TYPE_CHECKING"]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            is_folder = (package / source).is_dir()
            for target in [source / each.name for each in node.names] if is_folder else [source]:
                is_run = not any(node in body for body in typing)
                yield node.lineno, target.with_suffix(".py"), is_run


def problems(package: Path) -> Iterator[str]:
    modules = sorted(path.relative_to(package) for path in package.rglob("*.py"))
    order = graphlib.TopologicalSorter[Path]()
    lines = Counter[Path]()
    for module in modules:
        lines[module.parent] += len((package / module).read_text("utf-8").splitlines())
        if layer(module) not in LAYERS:
            yield f"{module} belongs to no layer"
            continue
        for line, target, is_run in imports(package, module):
            if layer(target) in LAYERS[: LAYERS.index(layer(module))]:
                yield f"{module}:{line}: imports {target}, which is above it"
            if str(module) in ADAPTERS and str(target).startswith("_"):
                yield f"{module}:{line}: imports {target}, which other adapters cannot"
            if is_run:
                order.add(module, target)
    try:
        order.prepare()
    except graphlib.CycleError as cycle:
        yield "a cycle of imports: " + " -> ".join(map(str, reversed(cycle.args[1])))
    for folder, count in lines.items():
        if count > MOST_FOLDER_LINES:
            yield f"{folder} has {count} lines: split it by subject"


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
