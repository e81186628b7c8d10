"""Suggestions, completion in real shells, and the man page."""

import os
import pty
import re
import select
import subprocess

import pytest

HOSTILE = "a $(touch ran) `touch ran` 'b\" ;c*"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("improt", "import"),
        ("list", "ls"),
        ("remove", "rm"),
        ("LS", "ls"),
        ("help verfy", "verify"),
        ("ls s --jso", "--json"),
        ("ls s -json", "--json"),
        ("prune s --dryrun", "--dry-run"),
        ("policy s r --keep_last=3", "--keep-last"),
        ("upload", None),
        ("ls s --colour", None),
        ("ls s -x", None),
        ("ls s ---", None),
        ("x" * 500, None),
    ],
)
def test_a_mistyped_name_gets_a_suggestion_if_one_is_near(cli, line, meant):
    found = re.search(r"did you mean '(.*?)'\?", cli.fails(*line.split(), status=2))
    assert (found and found[1]) == meant


@pytest.fixture
def folder(store, add):
    add("sft@100", "--tag=paper")
    add("sft@200")
    add(f"{HOSTILE}@1")
    return store.parent


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["re"], "repair report"),
        (["help", "d"], "diff du drain"),
        (["prune", "--d"], "--dry-run"),
        (["export", "--dtype", "f"], "f16 f32 f64"),
        (["export", "--dtype=b"], "--dtype=bf16"),
        *((["ls", f"{home}/store", "s"], "sft") for home in ("~", "$HOME", "${HOME}")),
        (["completion", ""], "bash zsh fish"),
        (["ls", "st"], ""),
        (["ls", "store", "s"], "sft"),
        (["--timeout", "1s", "show", "--json", "store", "sft@1"], "sft@100"),
        (["diff", "store", "sft", "s"], "sft@latest sft@best sft@100 sft@paper sft@200"),
        (["import", "file", "store", "s"], "sft"),
        (["sync", "store", "elsewhere", "a", "sft@p"], "sft@paper"),
        (["export", "store", "sft", "s"], ""),
        (["ls", "store", "sft", "s"], ""),
        (["ls", "absent", "s"], ""),
    ],
)
def test_what_a_word_may_become(cli, folder, words, offered):
    done = cli("--complete", *words, cwd=folder, env={"HOME": str(folder)})
    assert (done.stdout.split(), done.stderr) == (offered.split(), "")
    assert not (folder / "absent").exists()


SETUP = {
    "bash": (["--norc", "-i"], "source <(chunkpoint completion bash)"),
    "zsh": (["-f", "-i"], "autoload compinit; compinit -uD; source <(chunkpoint completion zsh)"),
    "fish": (["--no-config", "-i"], "chunkpoint completion fish | source"),
}


def typed_into(shell, lines, cli, folder):
    """Types the lines at a prompt, and waits until the shell has left."""
    flags, setup = SETUP[shell]
    path = f"{cli.path.parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "HOME": str(folder), "TERM": "xterm"}
    env = {name: value for name, value in env.items() if not name.startswith("XDG_")}
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command = ["setsid", "--ctty", "--wait", shell, *flags]
    with subprocess.Popen(command, cwd=folder, env=env, **streams) as process:
        try:
            for number, line in enumerate([setup, *lines]):
                os.write(ours, f"{line}; echo > done{number}\r".encode())
                for _ in range(1200):
                    if select.select([ours], [], [], 0.1)[0]:
                        os.read(ours, 1 << 16)
                    elif (folder / f"done{number}").exists():
                        break
        finally:
            process.kill()
            os.close(theirs)
            os.close(ours)


@pytest.mark.parametrize("shell", SETUP)
def test_a_shell_completes_commands_files_and_refs_and_runs_no_name(cli, folder, shell):
    (folder / "unique.txt").write_text("result")
    lines = [
        "chunkpoint metr\t ~/store sft@pa\t loss=1",
        "chunkpoint attach store sft@2\t uniq\t --na\t notes",
        "chunkpoint policy store a\t --keep-l\t 7",
    ]
    typed_into(shell, lines, cli, folder)
    first, second = cli.json("ls", folder / "store", "sft")
    if shell == "bash":  # which closes the quote by itself
        for done in folder.glob("done*"):
            done.unlink()
        typed_into(shell, ["chunkpoint metric store 'sft@pa\t x=2"], cli, folder)
        assert cli.json("show", folder / "store", "sft@paper")["metrics"]["x"] == 2
    assert (first["metrics"], second["attachments"]) == ({"loss": 1}, ["notes"])
    assert [row["run"] for row in cli.json("policy", folder / "store")] == [HOSTILE]
    assert not (folder / "ran").exists()


def test_the_man_page_has_every_commands_help_and_no_fault(cli):
    groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n"]
    page = subprocess.run(
        groff, input=cli("man").stdout, capture_output=True, text=True, check=True
    )
    assert page.stderr == ""
    shown = " ".join(page.stdout.split())
    for name in cli("--complete", "").stdout.split():
        summary, usage, details, flags, example = cli(name, "--help").stdout.split("\n\n")
        usage = usage.removeprefix("Usage: ").removesuffix("[FLAG...]")
        for part in (summary, usage, details, *flags.splitlines()[1:], example):
            assert " ".join(part.split()) in shown
