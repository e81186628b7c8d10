"""The `chunkpoint` that pip puts on PATH. It tells the real command which Python has the package,
and lies outside the package so as not to wait for NumPy."""

import os
import sys


def main() -> None:
    if not os.environ.get("CHUNKPOINT_PYTHON"):
        os.environ["CHUNKPOINT_PYTHON"] = sys.executable
    os.execv(os.path.join(os.path.dirname(__file__), "chunkpoint", "chunkpoint"), sys.argv)
