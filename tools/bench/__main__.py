"""Runs Chunkpoint and its peers in turn, and prints median ratios against the targets."""

import argparse
import importlib
import json
import os
import pkgutil
import platform
import re
import tempfile
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

from . import chart, sections
from .harness import Bench, Result

SECTIONS = [module.name for module in pkgutil.iter_modules(sections.__path__)]
# Once these have loaded JAX for Orbax, the others could no longer fork their ranks.
LAST = ["load", "save", "size"]
DEFAULT = [name for name in SECTIONS if name != "gpu" or torch.cuda.is_available()]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/bench/run", description=__doc__)
    add = parser.add_argument
    add(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"{', '.join(SECTIONS)} (default: all that can run)",
    )
    add("--rounds", type=int, default=5, help="how often each contender runs (default: 5)")
    add(
        "--dir",
        type=lambda given: Path(given).absolute(),
        help="a folder on the disk to measure, with 15 GB free (default: build)",
    )
    add("--json", type=Path, metavar="FILE", help="also write the report here, with every time")
    add("--chart", type=Path, metavar="FILE", help="also draw the main times here, as SVG")
    add("--tiny", action="store_true", help="try the benchmark on a toy; its figures mean nothing")
    add("--build", type=Path, required=True, help=argparse.SUPPRESS)
    add("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.dir = options.dir or options.build
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.chart and not chart.SECTIONS.issubset(options.sections or DEFAULT):
        parser.error(f"--chart needs the sections {', '.join(sorted(chart.SECTIONS))}")
    for folder in [options.dir, *(file.parent for file in (options.json, options.chart) if file)]:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return options


def describe_machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "kernel": platform.release(),
        **{package: version(package) for package in ("torch", "safetensors")},
    }


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def show(result: Result) -> None:
    line = f"  {result.name:<64}{result.value:>8.3f} {result.unit:<4}"
    if result.met is not None:
        bound = f">= {result.at_least:g}" if result.at_most is None else f"<= {result.at_most:g}"
        line += f"{bound:<10} {'met' if result.met else 'MISSED'}"
    print(line.rstrip())
    if result.seconds:
        spreads = (
            f"{name} {duration(median(times))} ({duration(min(times))} to {duration(max(times))})"
            for name, times in result.seconds.items()
        )
        print(f"      {'; '.join(spreads)}")


def main() -> None:
    options = parse_arguments()
    machine = describe_machine()
    print(", ".join(f"{key} {value}" for key, value in machine.items()))

    results: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.dir) as scratch:
        bench = Bench(options.build, Path(scratch), options.cache, options.rounds, options.tiny)
        for name in sorted(options.sections or DEFAULT, key=LAST.__contains__):
            section = importlib.import_module(f"{sections.__name__}.{name}")
            print(f"\n{name}: {section.__doc__}", flush=True)
            for result in section.measure(bench):
                show(result)
                results.setdefault(name, []).append(result)

    rows = [
        {"section": name, **asdict(result), "met": result.met}
        for name, measured in results.items()
        for result in measured
    ]
    verdicts = [row["met"] for row in rows]
    print(f"\nTargets: {verdicts.count(True)} met, {verdicts.count(False)} missed", flush=True)
    if options.json:
        report = {"machine": machine, "rounds": options.rounds, "tiny": options.tiny}
        options.json.write_text(json.dumps({**report, "results": rows}, indent=1) + "\n")
    if options.chart:
        options.chart.write_text(chart.draw(results))


if __name__ == "__main__":
    main()
