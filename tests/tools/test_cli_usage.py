"""Help, flags, strict values, exit statuses, progress and interrupts."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess
import time

import pytest

COMMANDS = [
    *("import", "export", "ls", "show", "diff", "du", "metric", "tag", "attach", "policy"),
    *("prune", "rm", "gc", "verify", "repair", "sync", "sql", "report"),
]


def test_overview_lists_every_command(cli):
    overview = cli("--help").stdout
    assert set(COMMANDS) <= set(re.findall(r"^  (\w+) {2,}[A-Z]", overview, re.MULTILINE))
    assert cli("help").stdout == cli("-h").stdout == overview


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_is_right_usage(cli, tmp_path, name):
    text = cli(name, "--help").stdout
    assert f"Usage: chunkpoint {name} " in text
    assert cli("help", name).stdout == text
    assert max(map(len, text.splitlines())) <= 100
    program, *example = shlex.split(text.split("Example:")[1])
    assert (program, example[0]) == ("chunkpoint", name)
    assert cli(*example, cwd=tmp_path, status=None).returncode in (0, 1)


def test_version(cli):
    version = cli.json("--version")["version"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    assert cli("--version").stdout == f"chunkpoint {version}\n"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "no command"),
        ("list s", "'list'"),
        ("ls", "STORE"),
        ("ls s run extra", "'extra'"),
        ("ls ''", "empty"),
        ("prune s ''", "empty"),
        ("ls s --jso", "'--jso'"),
        ("ls s --dry-run", "ls does not take --dry-run"),
        ("ls s --json=yes", "--json takes no value"),
        ("ls s --timeout", "--timeout needs a value"),
        ("ls s --timeout 30", "'30'"),
        ("ls s --timeout 1M", "'1M'"),
        ("ls s --timeout 0s", "'0s'"),
        ("ls s --threads 0", "'0'"),
        ("ls s --threads 4294967297", "'4294967297'"),
        ("import f s run", "'run'"),
        ("import f s run@latest", "'run@latest'"),
        ("import f s run@-1", "'run@-1'"),
        ("import f s @1", "'@1'"),
        ("import f s run@9223372036854775808", "'run@9223372036854775808'"),
        ("import f s run@1 --tag --json", "--tag needs a value"),
        ("import f s run@1 --meta 1 --meta 2", "--meta is given twice"),
        ("import f s run@1 --metric loss", "'loss'"),
        ("import f s run@1 --metric =1", "'=1'"),
        ("import f s run@1 --metric loss=", "'loss='"),
        ("import f s run@1 --metric loss=1,5", "'1,5'"),
        ("import f s run@1 --metric loss=0x10", "'0x10'"),
        ("import f s run@1 --metric loss=1e999", "'1e999'"),
        ("import f s run@1 --min-free 4G", "'4G'"),
        ("import f s run@1 --min-free -1GB", "'-1GB'"),
        ("import f s run@1 --min-free 1.5", "'1.5'"),
        ("import f s run@1 --min-free 1e3MB", "'1e3MB'"),
        ("import f s run@1 --min-free 99999999PB", "'99999999PB'"),
        ("export s run out --max-shard-size 0", "'0'"),
        ("export s run out --dtype i8", "'i8'"),
        ("metric s run@1", "K=V"),
        ("metric s run@1 a=1 b=two", "'two'"),
        ("rm s run", "RUN@REF"),
        ("rm s run@latest --force", "rm does not take --force"),
        ("import f s run@1 --force", "import does not take --force"),
        ("rm s run@", "RUN@REF"),
        ("policy s run --keep-last 1.5", "'1.5'"),
        ("policy s run --keep-last -1", "'-1'"),
        ("policy s run --keep-best loss:low:1", "'loss:low:1'"),
        ("policy s run --keep-best loss:min", "'loss:min'"),
        ("policy s run --keep-best :min:1", "':min:1'"),
        ("policy s run --keep-best loss:min:1:x", "'loss:min:1:x'"),
        ("policy s run --keep-younger soon", "'soon'"),
        ("policy s run --clear --keep-last 1", "--clear"),
        ("policy s run --hold-from 5", "needs --hold"),
        ("policy s --keep-last 1", "STORE RUN"),
        ("sql s", "QUERY"),
        ("sql s 'select 1' --json --csv", "--csv"),
        ("report s", "-o FILE"),
        ("completion csh", "bash|zsh|fish"),
        ("man ls", "no operand"),
    ],
)
def test_wrong_usage_names_the_fault_and_touches_nothing(cli, tmp_path, line, named):
    assert named in cli.fails(*shlex.split(line), status=2, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "line",
    [
        *("export s r out", "ls s", "show s r", "diff s r r", "du s", "metric s r a=1"),
        *("tag s r t", "attach s r .", "policy s r", "policy s r --clear", "prune s", "rm s r@1"),
        *("gc s", "verify s", "repair s", "sql s 'select 1'", "report s -o r.html"),
        "import absent.safetensors s r@1",
    ],
)
def test_a_missing_store_is_not_created(cli, tmp_path, line):
    cli.fails(*shlex.split(line), cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_flags_go_anywhere_in_either_form(cli, store, make_safetensors):
    source = make_safetensors()
    cli("--tag", "a", "import", "--metric=x=1", source, "--threads", "1", store, "r@1", "--tag=b")
    (row,) = cli.json("--timeout=1.5m", "ls", store)
    assert (row["tags"], row["metrics"]) == (["a", "b"], {"x": 1})


def test_two_dashes_end_the_flags(cli, store, make_safetensors):
    cli("import", make_safetensors(), store, "--", "--json@1")
    assert [row["run"] for row in cli.json("ls", store)] == ["--json"]


def test_an_error_spells_out_control_characters(cli):
    assert r"'\x1b[2J\n'" in cli.fails("\x1b[2J\n", status=2)


def test_a_failed_write_to_standard_output_is_a_failure(cli, store, add):
    add("r@1")
    with open("/dev/full", "w") as full:
        assert "No space left" in cli.fails("ls", store, stdout=full)


def test_closed_standard_output_fails_and_harms_nothing(cli, store, add):
    add("r@1")
    query = "SELECT hex(zeroblob(100000))"
    assert "standard output" in cli.fails("sql", store, query, preexec_fn=lambda: os.close(1))
    cli("verify", store)


def test_a_reader_that_left_gets_no_message(cli, store, add):
    add("r@1")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert cli("ls", store, stdout=pipe, status=1).stderr == ""


def on_terminal(cli, stream, *args):
    """Returns what the command wrote to `stream`, which is a terminal."""
    ours, theirs = pty.openpty()
    with cli.start(*args, **{stream: theirs}) as process, os.fdopen(ours, "rb", 0) as terminal:
        os.close(theirs)
        seen = b""
        with contextlib.suppress(OSError):  # how Linux reports the end of a terminal
            while more := terminal.read(4096):
                seen += more
    assert process.returncode == 0
    return seen.decode()


def test_progress_shows_on_a_terminal_and_is_wiped(cli, store, make_safetensors):
    seen = on_terminal(cli, "stderr", "import", make_safetensors(), store, "r@1")
    *frames, wipe = [frame for frame in seen.split("\r") if frame]
    assert frames[0].startswith("Importing")
    assert wipe == " " * len(frames[-1])


def test_a_pipe_gets_no_progress(cli, store, make_safetensors):
    assert cli("import", make_safetensors(), store, "r@1").stderr == ""
    assert cli("verify", store).stderr == ""


def test_csv_on_a_terminal_carries_no_escapes(cli, store, add):
    add("r@1")
    seen = on_terminal(cli, "stdout", "sql", store, "SELECT char(27) || '[2J' AS t", "--csv")
    assert seen.split() == ["t", r"\x1b[2J"]


def bytes_read(pid):
    with open(f"/proc/{pid}/io") as counters:
        return int(counters.readline().split()[1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_cancels_an_import_and_cleans_up(cli, store, add, tmp_path, number):
    add("r@1")
    huge = tmp_path / "huge.bin"
    with huge.open("wb") as sparse:
        sparse.write(os.urandom(40 << 20))
        sparse.truncate(32 << 30)

    def as_in_the_foreground():
        signal.signal(number, signal.SIG_DFL)

    with cli.start("import", huge, store, "r@2", preexec_fn=as_in_the_foreground) as process:
        while process.poll() is None and bytes_read(process.pid) < 100 << 20:
            time.sleep(0.01)
        process.send_signal(number)
        try:
            _, errors = process.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            process.kill()
            raise
    huge.unlink()
    assert (process.returncode, errors) == (1, "chunkpoint: interrupted\n")
    assert [row["step"] for row in cli.json("ls", store, "--all")] == [1]
    assert cli.json("gc", store) == []
    assert sum(path.stat().st_size for path in store.rglob("*")) < 8 << 20
