"""Makes an unpacked wheel stand alone. tools/wheel runs this in its conda environment.

The environment's libraries go into the wheel, with their licence notices. Their files and all
their symbols get new names. Otherwise the loader would bind them to any OpenSSL or SQLite that the
process has in its global scope, as it has when Python links them statically.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = Path(sys.prefix)
PRIVATE = "chunkpoint_"
LIBRARIES = "chunkpoint.libs"
# Nothing can exist below it, so nobody can plant a configuration or a plug-in there.
NOWHERE = b"/dev/null"


def output(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def needs(binary: Path) -> list[str]:
    return output("patchelf", "--print-needed", binary).split()


def find_libraries(binaries: list[Path]) -> set[str]:
    """The environment has no glibc, which is all that is left to the system."""
    found: set[str] = set()
    pending = list(binaries)
    while pending:
        for name in needs(pending.pop()):
            if name not in found and (PREFIX / "lib" / name).exists():
                found.add(name)
                pending.append(PREFIX / "lib" / name)
    return found


def without_prefix(binary: bytes) -> bytes:
    """Conda has written its prefix into the paths of certificates, settings and plug-ins."""
    prefix = bytes(PREFIX)
    return re.sub(
        re.escape(prefix) + rb"[^\0]*",
        lambda text: text[0].replace(prefix, NOWHERE).ljust(len(text[0]), b"\0"),
        binary,
    )


def exports(library: Path, nm: Path) -> set[str]:
    listing = output(nm, "--dynamic", "--defined-only", "--portability", library)
    symbols = [line.split()[:2] for line in listing.splitlines()]
    return {name.split("@")[0] for name, kind in symbols if kind != "A"}  # A names a version


def relink(binary: Path, private: dict[str, str], symbols: str, run_path: str) -> None:
    output("patchelf", "--force-rpath", "--set-rpath", run_path, binary)
    for name in sorted(private.keys() & needs(binary)):
        output("patchelf", "--replace-needed", name, private[name], binary)
    output("patchelf", "--rename-dynamic-symbols", symbols, binary)


def copy_notices(names: set[str], folder: Path) -> None:
    files = {f"lib/{name}" for name in names}
    for record in sorted(PREFIX.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if files.isdisjoint(package["files"]) or package["license"] == "blessing":  # public domain
            continue
        notices = Path(package["link"]["source"]) / "info/licenses"
        if not notices.is_dir():
            sys.exit(f"{package['name']} has no licence notice in {notices}")
        shutil.copytree(notices, folder / f"{package['name']}-{package['version']}")


def bundle(wheel: Path) -> None:
    [nm] = PREFIX.glob("bin/*-linux-gnu-nm")
    [strip] = PREFIX.glob("bin/*-linux-gnu-strip")
    [metadata] = wheel.glob("*.dist-info")
    own = [wheel / "chunkpoint/chunkpoint", *wheel.glob("chunkpoint/*.so")]
    private = {name: f"lib{PRIVATE}{name.removeprefix('lib')}" for name in find_libraries(own)}
    copy_notices(set(private), metadata / "licenses/bundled")

    (wheel / LIBRARIES).mkdir()
    copies = {name: wheel / LIBRARIES / new_name for name, new_name in private.items()}
    for name, copy in copies.items():
        copy.write_bytes(without_prefix((PREFIX / "lib" / name).read_bytes()))
        copy.chmod(0o755)
    output(strip, "--strip-unneeded", *own, *copies.values())

    with tempfile.NamedTemporaryFile("w") as symbols:
        exported = {symbol for copy in copies.values() for symbol in exports(copy, nm)}
        symbols.writelines(f"{symbol} {PRIVATE}{symbol}\n" for symbol in sorted(exported))
        symbols.flush()
        for copy in copies.values():
            output("patchelf", "--set-soname", copy.name, copy)
            relink(copy, private, symbols.name, "$ORIGIN")
        for binary in own:
            relink(binary, private, symbols.name, f"$ORIGIN/../{LIBRARIES}")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]))
