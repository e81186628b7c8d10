"""The public interface as lines of fact, each of which a program may have come to rely on.

    python tests/tools/compatibility/interface.py build/chunkpoint

adds to interface.txt those of today's facts that docs/guarantees.md promises. It takes none out,
so a name stays promised although the docs stop showing it."""

import argparse
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

ROOT = Path(__file__).resolve().parents[3]
RECORD = Path(__file__).with_name("interface.txt")
PACKAGE = ROOT / "tools" / "python" / "chunkpoint"
# Callers only read these, so they may grow.
OWNED_BY_THE_LIBRARY = {"ckpt_info", "ckpt_entry", "ckpt_commit_event"}
MADE_BY_THE_PACKAGE = {
    "Checkpoint",
    "Checkpointer",
    "Commit",
    "ImportedFolder",
    "MirrorLag",
    "Resumed",
    "Run",
    "Save",
    "Saved",
}


def output(*command):
    return subprocess.check_output([str(word) for word in command], text=True, timeout=120)


def attribute(die, name):
    found = die.attributes.get(f"DW_AT_{name}")
    value = found and found.value
    return value.decode() if isinstance(value, bytes) else value


def type_of(die):
    """The type that a DWARF entry refers to, spelled from the inside out."""
    if "DW_AT_type" not in die.attributes:
        return "void"
    target = die.get_DIE_from_attribute("DW_AT_type")
    kind = target.tag.removeprefix("DW_TAG_")
    if kind == "pointer_type":
        return f"{type_of(target)}*"
    if kind == "const_type":
        return f"{type_of(target)} const"
    if kind == "array_type":
        return f"{type_of(target)}[{attribute(next(target.iter_children()), 'upper_bound') + 1}]"
    if kind == "subroutine_type":
        parameters = [
            type_of(each) if each.tag == "DW_TAG_formal_parameter" else "..."
            for each in target.iter_children()
        ]
        return f"{type_of(target)} ({', '.join(parameters)})"
    return attribute(target, "name") or kind


def struct_facts(die, name):
    fields = list(die.iter_children())
    for field in fields:
        at = attribute(field, "data_member_location")
        yield f"C field {name}.{attribute(field, 'name')} at {at}: {type_of(field)}"
    if fields:
        grows = attribute(fields[0], "name") == "struct_size" or name in OWNED_BY_THE_LIBRARY
        yield f"C struct {name} {'had' if grows else 'has'} {attribute(die, 'byte_size')} bytes"


def declared_facts(die):
    name = attribute(die, "name") or ""
    if die.tag == "DW_TAG_variable" and name.startswith("of_"):
        yield f"C function {name.removeprefix('of_')}: {type_of(die).removesuffix('*')}"
    elif die.tag == "DW_TAG_typedef" and name.startswith("ckpt_"):
        yield f"C type {name}: {type_of(die)}"
    elif die.tag == "DW_TAG_structure_type" and name.startswith("ckpt_"):
        yield from struct_facts(die, name)
    elif die.tag == "DW_TAG_enumeration_type":
        for each in die.iter_children():
            if attribute(each, "name").startswith("CKPT_"):
                yield f"C constant {attribute(each, 'name')} = {attribute(each, 'const_value')}"


def c_facts(library, scratch):
    """From the debug information of a file that takes the address of every public function."""
    headers = sorted(h for h in ROOT.glob("*/include/chunkpoint/*.h") if h.name != "bindings.h")
    declared = re.findall(r"CKPT_API[^;(]*\b(ckpt_\w+)\(", "".join(map(Path.read_text, headers)))
    exported = output("nm", "-D", "--defined-only", "--format=just-symbols", library).split()
    symbols = sorted({*declared} & {*exported})
    source = scratch / "all.c"
    lines = [f"#include <chunkpoint/{header.name}>" for header in headers]
    lines += [f"__typeof__({symbol}) *of_{symbol};" for symbol in symbols]
    source.write_text("\n".join(lines))
    flags = [f"-I{folder}" for folder in ROOT.glob("*/include")]
    for name, value in re.findall(
        r"#define (CKPT_\w+)(.*)", output("gcc", *flags, "-dM", "-E", source)
    ):
        yield f"C macro {name}" + (f" ={value}" if re.fullmatch(r" \(?-?\d+\)?", value) else "")
    built = scratch / "all.o"
    output("gcc", *flags, "-g", "-fno-eliminate-unused-debug-types", "-c", source, "-o", built)
    with built.open("rb") as file:
        for unit in ELFFile(file).get_dwarf_info().iter_CUs():
            for die in unit.get_top_DIE().iter_children():
                yield from declared_facts(die)


def signature_facts(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    parameters = parameters[1:] if parameters and parameters[0].name == "self" else parameters
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    required = [each.name for each in named if each.default is each.empty]
    yield f"Python {name} requires ({', '.join(required)})"
    for place, each in enumerate(named):
        where = "by name" if each.kind == each.KEYWORD_ONLY else f"at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"Python {name} takes {each.name} {where}{default}"


def is_exported(kind):
    return hasattr(importlib.import_module("chunkpoint"), kind.__name__)


def class_facts(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("chunkpoint")]
    for base in kind.__mro__[1:-1]:
        if base.__module__ == "builtins" or (base in own and is_exported(base)):
            yield f"Python {name} is a {base.__name__}"
    if hasattr(kind, "_fields"):  # callers unpack these, so they cannot grow
        yield f"Python {name} unpacks as {', '.join(kind._fields)}"
    if kind.__name__ not in MADE_BY_THE_PACKAGE and not issubclass(kind, (Exception, tuple)):
        yield from signature_facts(name, kind)
    # What a plug-in overrides is another library's interface, and must change when that does.
    theirs = {each for base in kind.__mro__ if base not in own for each in vars(base)}
    members = {each for base in own for each in (*vars(base), *inspect.get_annotations(base))}
    for member in {each for each in members - theirs if not each.startswith("_")}:
        yield f"Python {name}.{member}"
        if inspect.isfunction(getattr(kind, member, None)):
            yield from signature_facts(f"{name}.{member}", getattr(kind, member))


def python_facts():
    modules = [path.stem for path in PACKAGE.glob("[a-z]*.py")]
    for module in ["chunkpoint", *(f"chunkpoint.{stem}" for stem in modules)]:
        loaded = importlib.import_module(module)
        for member in loaded.__all__:
            name, value = f"{module}.{member}", getattr(loaded, member)
            yield f"Python {name}"
            if inspect.isclass(value):
                yield from class_facts(name, value)
            elif inspect.isfunction(value):
                yield from signature_facts(name, value)


def print_python_facts():
    import torch

    torch.jit.script = lambda function, *_, **__: function  # Megatron's import calls it
    sys.path.insert(0, str(PACKAGE.parent))
    print(*python_facts(), sep="\n")


def python_facts_apart():
    """In a process of their own, since some frameworks change PyTorch as they are imported."""
    code = "import interface; interface.print_python_facts()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=RECORD.parent,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return [line for line in done.stdout.splitlines() if line.startswith("Python ")]


def command_facts(command):
    listing = output(command, "--help").split("Commands:\n")[1].split("\n\n")[0]
    for name in re.findall(r"^  (\w+)", listing, re.MULTILINE):
        text = output(command, name, "--help")
        yield f"Command {name}"
        for flag, operand in re.findall(r"^  (?:-\w, )?(--[\w-]+)( \S)?", text, re.MULTILINE):
            yield f"Command {name} {flag}" + (" VALUE" if operand else "")


def sql_facts(command, scratch):
    output(command, "policy", scratch / "store", "run", "--keep-last", 1)
    query = """SELECT view.name AS view, field.name AS field, cid
               FROM sqlite_master AS view, pragma_table_info(view.name) AS field
               WHERE view.type = 'view'"""
    for row in json.loads(output(command, "sql", scratch / "store", query, "--json")):
        yield f"SQL {row['view']}.{row['field']} at {row['cid']}"


def facts(command):
    with tempfile.TemporaryDirectory() as folder:
        return {
            *c_facts(command.with_name("libchunkpoint.so"), Path(folder)),
            *python_facts_apart(),
            *command_facts(command),
            *sql_facts(command, Path(folder)),
        }


def shown_words(root=ROOT):
    """The names and flags in the examples, and in the code of the README and the docs."""
    code = [path.read_text() for path in (root / "tools" / "examples").glob("*.py")]
    for page in [root / "README.md", *(root / "docs").rglob("*.md")]:
        if page.name == "architecture.md":  # its names are internal
            continue
        code += re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL)
    return {*re.findall(r"--[\w-]+", "\n".join(code)), *re.findall(r"\w+", "\n".join(code))}


def is_promised(fact, shown):
    kind, name, *rest = fact.split()
    if kind == "Python":
        # The docs show members, as in `resumed.step`, without the name of their class.
        if rest[:1] == ["unpacks"]:
            return {field.rstrip(",") for field in rest[2:]} <= shown
        argument = rest[1:2] if rest[:1] == ["takes"] else []
        return {name.rpartition(".")[2], *argument} <= shown
    return kind != "Command" or {name, *rest[:1]} <= shown


def promised(today):
    shown = shown_words()
    return {fact for fact in today if is_promised(fact, shown)}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", type=Path)
    RECORD.touch()
    added = promised(facts(parser.parse_args().command))
    RECORD.write_text("\n".join(sorted(recorded() | added)) + "\n")
