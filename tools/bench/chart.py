"""The README's chart: the median times for the fp32 state, as bars in an SVG file."""

from collections.abc import Iterator, Mapping
from statistics import median
from xml.sax.saxutils import escape

from .harness import Result
from .states import FP32

FORMATS = {
    "chunkpoint": "Chunkpoint",
    "safetensors": "safetensors",
    "torch.save": "torch.save",
    "torch DCP": "DCP",
    "Orbax": "Orbax",
    "tensorizer": "tensorizer",
}
READERS = {**FORMATS, "fastsafetensors": "fastsafetensors"}
HELD = {"chunkpoint, held": "Chunkpoint", "dcp.async_save, held": "dcp.async_save"}

# A title, the section and start of the names of its results, and what to call each contender.
PANELS = [
    ("Durable save", "save", f"{FP32}: new", FORMATS),
    ("CPU time of that save", "save", f"{FP32}: CPU time", FORMATS),
    ("Save to tmpfs", "save", f"{FP32}: on tmpfs", FORMATS),
    ("Training held by an asynchronous save", "python", "training held", HELD),
    ("Load from the disk", "load", f"{FP32}: cold", READERS),
    ("Load from the page cache", "load", f"{FP32}: warm", READERS),
]
SECTIONS = {section for _, section, _, _ in PANELS}

PANEL_WIDTH, PANEL_HEIGHT, MARGIN, LABEL_WIDTH, LONGEST_BAR, ROW = 400, 186, 16, 110, 220, 22


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def panel(title: str, seconds: Mapping[str, float]) -> Iterator[str]:
    yield text(0, 14, title, ' font-weight="bold"')
    for row, (label, value) in enumerate(seconds.items(), 1):
        top, length = row * ROW + 2, LONGEST_BAR * value / max(seconds.values())
        fill = "#1f6feb" if label == "Chunkpoint" else "#a8b1bb"
        yield text(0, top + 12, label)
        yield f'<rect x="{LABEL_WIDTH}" y="{top}" width="{length:.0f}" height="16" fill="{fill}"/>'
        yield text(LABEL_WIDTH + length + 6, top + 12, f"{value:.2f} s")


def draw(results: Mapping[str, list[Result]]) -> str:
    """`results` has those of each of SECTIONS."""
    width, height = 2 * PANEL_WIDTH + MARGIN, len(PANELS) // 2 * PANEL_HEIGHT + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (title, section, start, labels) in enumerate(PANELS):
        times = {
            name: rounds
            for result in results[section]
            if result.name.startswith(start)
            for name, rounds in result.seconds.items()
        }
        x, y = MARGIN + index % 2 * PANEL_WIDTH, MARGIN + index // len(PANELS) // 2 * PANEL_HEIGHT
        lines.append(f'<g transform="translate({x} {y})">')
        lines += panel(title, {label: median(times[name]) for name, label in labels.items()})
        lines.append("</g>")
    return "\n".join([*lines, "</svg>", ""])
