"""Importing an output folder as a run. None of this may need Python."""

import io
import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from model_files import files_of, index_of, values, write, write_folder

FROZEN = values(0, 300_000)


@pytest.fixture(autouse=True)
def no_python(monkeypatch, tmp_path):
    monkeypatch.setenv("CHUNKPOINT_PYTHON", str(tmp_path / "absent"))


def archive(text):
    """Starts and ends as the files of torch.save do."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as zipped:
        zipped.writestr("archive/data.pkl", text * 100)
    return file.getvalue()


def trainer_files(step):
    history = [{"step": n, "loss": 100 / n, "epoch": n / 10} for n in range(5, step + 1, 5)]
    history.append({"eval_loss": step / 4, "eval_name": "dev", "step": step})
    return {
        "model.safetensors": {"frozen": FROZEN, "head": values(step)},
        "config.json": "{}",
        "optimizer.pt": archive(f"moments {step}"),
        "rng_state.pth": archive("random"),
        "training_args.bin": archive("arguments"),
        "trainer_state.json": json.dumps({"global_step": step, "log_history": history}),
    }


@pytest.fixture
def output(tmp_path):
    for step in (5, 20, 100):
        write_folder(tmp_path / "my output" / f"checkpoint-{step}", trainer_files(step))
    return tmp_path / "my output"


def actions(result):
    return [(each["step"], each["action"]) for each in result["folders"]]


def test_each_folder_becomes_a_step_with_its_metrics(cli, store, output, tmp_path):
    write(output / "runs/events", "")
    done = cli("import", output, store, "sft", "--meta", '{"old":true}')
    rows = cli.json("ls", store, "sft")
    assert [(row["step"], row["metrics"]) for row in rows] == [
        (step, {"loss": 100 / step, "epoch": step / 10, "eval_loss": step / 4})
        for step in (5, 20, 100)
    ]
    saving = 1 - sum(r["new_bytes"] for r in rows) / sum(r["logical_bytes"] for r in rows)
    assert saving > 0.66 and f"{saving:.1%} saved" in done.stdout
    assert "Imported 3 checkpoints into sft" in done.stdout
    assert "my output/runs: it is in no step's folder" in done.stderr
    assert cli.json("show", store, "sft@20")["metadata"] == {"old": True}
    cli("export", store, "sft@20", tmp_path / "back")
    assert files_of(tmp_path / "back") == files_of(output / "checkpoint-20")


def test_a_number_that_was_logged_as_text_is_a_metric(cli, store, tmp_path):
    logged = {"step": "5", "loss": "2.5", "lr": "5e-05", "date": "2024-02-01", "note": ""}
    files = {**trainer_files(5), "trainer_state.json": json.dumps({"log_history": [logged]})}
    write_folder(tmp_path / "out/checkpoint-5", files)
    cli("import", tmp_path / "out", store, "sft")
    assert cli.json("show", store, "sft")["metrics"] == {"loss": 2.5, "lr": 5e-05}


def test_raw_deepspeed_folders_come_back_byte_for_byte(cli, store, tmp_path):
    names = ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"]
    for step, count in ((1, 1), (2, 2), (3, 1)):
        files = {name: archive(f"{name} {step}") for name in names[:count]}
        write_folder(tmp_path / f"ds/global_step{step}", files)
    done = cli("import", tmp_path / "ds", store, "ds", "--raw", status=1)
    assert f"skipped global_step3: it lacks {names[1]}, which global_step2 has" in done.stderr
    for step in (1, 2):
        cli("export", store, f"ds@{step}", tmp_path / str(step))
        assert files_of(tmp_path / str(step)) == files_of(tmp_path / f"ds/global_step{step}")


def cut_short(name):
    return lambda folder: write(folder / name, (folder / name).read_bytes()[:-30])


def keep_only(*names):
    return lambda folder: [file.unlink() for file in folder.iterdir() if file.name not in names]


def lose_shard(folder):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    write(folder / "model.safetensors.index.json", index_of({"w": "gone.safetensors"}))


HALF_WRITTEN = {
    "holds no files": keep_only(),
    "it has no weights": keep_only("config.json"),
    "but no trainer_state.json": keep_only("model.safetensors", "training_args.bin"),
    "model.safetensors: ": cut_short("model.safetensors"),
    "optimizer.pt is truncated": cut_short("optimizer.pt"),
    "rng_state.pth is empty": lambda folder: write(folder / "rng_state.pth", ""),
    "trainer_state.json: malformed JSON": cut_short("trainer_state.json"),
    "but no .metadata": lambda folder: write(folder / "optimizer_0/__0_0.distcp", "x"),
    "but no index": lambda folder: (folder / "model.safetensors").rename(
        folder / "model-00001-of-00002.safetensors"
    ),
    "which is missing": lose_shard,
    "dangling": lambda folder: (folder / "link").symlink_to("gone"),
    "did not finish": lambda folder: folder.rename(folder.with_name(f"tmp-{folder.name}")),
}


@pytest.mark.parametrize("flags", [(), ("--raw",)])
def test_half_written_folders_are_skipped_by_name(cli, store, tmp_path, flags):
    for step, harm in enumerate([*HALF_WRITTEN.values(), str], 1):
        harm(write_folder(tmp_path / f"out/checkpoint-{step}", trainer_files(step)))
    done = cli("import", tmp_path / "out", store, "sft", *flags, status=1)
    *warnings, error = done.stderr.splitlines()
    for step, (words, line) in enumerate(zip(HALF_WRITTEN, warnings, strict=True), 1):
        assert f"checkpoint-{step}: " in line and words in line
    assert "skipped 12 of the 13 folders" in error
    assert [row["step"] for row in cli.json("ls", store)] == [13]


def test_a_second_import_goes_on_where_the_first_stopped(cli, store, output):
    keep_only("config.json", "model.safetensors")(output / "checkpoint-100")
    first = cli.json("import", output, store, "sft", status=1)
    assert actions(first) == [(5, "imported"), (20, "imported"), (100, "skipped")]
    assert "which checkpoint-20 has" in first["folders"][2]["problem"]

    write_folder(output / "checkpoint-100", trainer_files(100))
    cli("rm", store, "sft@5")
    second = cli.json("import", output, store, "sft")
    assert actions(second) == [(5, "removed"), (20, "present"), (100, "imported")]
    assert second["folders"][1]["id"] == first["folders"][1]["id"]
    assert [row["step"] for row in cli.json("ls", store)] == [20, 100]


def test_another_jobs_folder_is_not_taken_for_imported(cli, store, output):
    cli("import", output, store, "sft")
    write(output / "checkpoint-20/optimizer.pt", archive("moments 21"))
    shutil.copytree(output / "checkpoint-5", output / "global_step5")
    problems = [f["problem"] for f in cli.json("import", output, store, "sft", status=1)["folders"]]
    assert problems[:2] == [None, "checkpoint-5 has the same step"]
    assert "sft@20 holds other files" in problems[2]
    shutil.rmtree(output / "global_step5")
    again = cli.json("import", output, store, "sft", "--overwrite")
    assert actions(again) == [(5, "imported"), (20, "imported"), (100, "imported")]


def flip(name, offset):
    """Changes one bit, and neither the file's size nor its time."""

    def change(folder):
        before, data = (folder / name).stat(), bytearray((folder / name).read_bytes())
        data[offset] ^= 1
        (folder / name).write_bytes(data)
        os.utime(folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))

    return change


def edit_header(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"pt"', b'"np"', 1))


CHANGES = {
    "bytes differ": flip("model.safetensors", -1),
    "its bytes": flip("optimizer.pt", 60),
    "differ": edit_header,
    "the store lacks": lambda folder: write(folder / "notes", ""),
    'file "config.json" has another size': lambda folder: write(folder / "config.json", "{ }"),
    "the folder lacks": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("first", [(), ("--raw",)])
def test_a_folder_is_present_only_if_every_byte_is(cli, store, tmp_path, first):
    folders = [tmp_path / f"out/step_{n}" for n in range(len(CHANGES) + 1)]
    for folder in folders:
        write_folder(folder, trainer_files(5))
    cli("import", tmp_path / "out", store, "sft", *first)
    for folder, change in zip(folders[:-1], CHANGES.values(), strict=True):
        change(folder)
    for flags in ((), ("--raw",)):
        *changed, same = cli.json("import", tmp_path / "out", store, "sft", *flags, status=1)[
            "folders"
        ]
        assert same["action"] == "present"
        for words, row in zip(CHANGES, changed, strict=True):
            assert row["action"] == "skipped" and words in row["problem"]


def test_a_step_that_was_imported_by_itself_is_compared_too(cli, store, output):
    cli("import", output / "checkpoint-5", store, "sft@5")
    cli("import", output / "checkpoint-5", store, "sft@20")
    found = cli.json("import", output, store, "sft", status=1)
    assert actions(found) == [(5, "present"), (20, "skipped"), (100, "imported")]


def test_a_folder_whose_stored_copy_has_rotted_is_not_present(cli, store, output):
    cli("import", output, store, "sft")
    pack = max(store.rglob("pack-*"), key=lambda path: path.stat().st_size)
    pack.chmod(0o644)
    flip(pack.name, pack.stat().st_size // 2)(pack.parent)
    folders = cli.json("import", output, store, "sft", status=1)["folders"]
    assert ["is damaged: overwrite it" in row["problem"] for row in folders] == [True] * 3


def test_an_import_by_the_first_release_is_known_by_its_contents(cli, tmp_path):
    """The archive has a folder, and the store that release 0.1.0 made of it."""
    packed = Path(__file__).parent / "compatibility/imported-run.tar.gz"
    subprocess.run(["tar", "-xf", packed, "-C", tmp_path], check=True)
    command = ("import", tmp_path / "output", tmp_path / "store", "sft")
    assert actions(cli.json(*command)) == [(1, "present")]
    flip("model.safetensors", -1)(tmp_path / "output/checkpoint-1")
    assert actions(cli.json(*command, status=1)) == [(1, "skipped")]


def test_the_state_as_python_and_editors_write_it(cli, store, output):
    history = [
        {"loss": 9, "grad_norm": float("inf"), "scores": [float("nan"), {}], "step": 5},
        {"step": 5, "loss": float("nan"), "total_flos": 10**25, "done": True, "NaN": -1e-7},
    ]
    text = json.dumps({"log_history": history, "best_metric": float("-inf")}, indent=2)
    write(output / "checkpoint-5/trainer_state.json", "\ufeff" + text.replace("\n", "\r\n"))
    cli("import", output, store, "sft")
    expected = {"loss": "NaN", "grad_norm": "Infinity", "total_flos": 1e25, "NaN": -1e-7}
    assert cli.json("ls", store)[0]["metrics"] == expected


def test_without_python_it_imports_the_folders_before_pytorchs(cli, store, tmp_path):
    write(tmp_path / "out/checkpoint-1/numbers.bin", b"no pickle, whatever its name")
    assert actions(cli.json("import", tmp_path / "out", store, "a")) == [(1, "imported")]
    write(tmp_path / "out/checkpoint-2/pytorch_model.bin", archive("weights"))
    done = cli("import", tmp_path / "out", store, "b", "--json", status=1)
    assert actions(json.loads(done.stdout)) == [(1, "imported")]
    assert "needs Chunkpoint's Python package" in done.stderr


def test_a_forgotten_step_is_wrong_usage(cli, store, output):
    for source in (output / "checkpoint-5", output / "checkpoint-5/model.safetensors"):
        assert "'sft' is not RUN@STEP" in cli.fails("import", source, store, "sft", status=2)
    assert "one checkpoint" in cli.fails("import", output, store, "sft", "--tag=a", status=2)
    assert "No such file" in cli.fails("import", output / "absent", store, "sft", status=2)
    assert not store.exists()
