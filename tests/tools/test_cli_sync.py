"""`chunkpoint sync` between folders and real object storage."""

import math
import signal
import time

import numpy as np
from support.s3_proxy import error


def essentials(cli, store):
    keys = ("run", "step", "id", "metrics", "tags", "attachments", "metadata")
    return [{key: row[key] for key in keys} for row in cli.json("ls", store)]


def test_a_store_goes_to_object_storage_and_back_whole(cli, store, add, s3_store, tmp_path):
    add("sweep/a@1", "--tag=first", '--meta={"lr": 0.1}', loss=2.0)
    add("sweep/a@2", loss=1.0)
    add("b@5")
    (tmp_path / "eval.txt").write_text("0.93")
    cli("attach", store, "sweep/a@2", tmp_path / "eval.txt")
    cli("policy", store, "sweep/a", "--keep-best", "loss:min:2")

    rows = cli.json("sync", store, s3_store)
    assert [(row["action"], row["step"], row["attachment"]) for row in rows] == [
        ("copied", 5, None),
        ("copied", 1, None),
        ("copied", 2, None),
        ("copied", 2, "eval.txt"),
    ]
    assert cli("sync", store, s3_store).stdout == "Nothing to send\n"

    back = tmp_path / "back"
    cli("sync", s3_store, back)
    assert essentials(cli, back) == essentials(cli, store)
    assert cli.json("policy", back) == cli.json("policy", store)
    cli("export", back, "sweep/a@best", tmp_path / "best.safetensors")
    original = (tmp_path / "model-2.safetensors").read_bytes()
    assert (tmp_path / "best.safetensors").read_bytes() == original


def test_frozen_weights_are_sent_once(cli, store, add, tmp_path):
    add("r@1")
    (first,) = cli.json("sync", store, tmp_path / "copy")
    add("r@2")
    (second,) = cli.json("sync", store, tmp_path / "copy", "r@2")
    assert second["sent_bytes"] < first["sent_bytes"] / 4  # a fifth of the model is trained


def test_a_wrong_source_or_name_creates_nothing(cli, store, add, tmp_path):
    copy = tmp_path / "copy"
    assert "no Chunkpoint store" in cli.fails("sync", store, copy)
    add("r@1")
    assert "steps, newest first: 1" in cli.fails("sync", store, copy, "r", "r@2")
    assert "itself" in cli.fails("sync", store, store / ".." / store.name)
    assert not copy.exists()


def test_a_killed_sync_shows_nothing_partial_and_goes_on(cli, store, make_safetensors, tmp_path):
    for step in range(1, 7):
        weights = np.random.default_rng(step).integers(0, 256, 4 << 20, dtype=np.uint8)
        cli("import", make_safetensors({"w": weights}), store, f"r@{step}")
    copy = tmp_path / "copy"
    with cli.start("sync", store, copy) as running:
        while running.poll() is None and not (copy / "log/00000000/00/03").exists():
            time.sleep(0.001)
        running.send_signal(signal.SIGKILL)
    cli("verify", copy)
    arrived = [row["step"] for row in cli.json("ls", copy)]
    assert 1 in arrived
    assert arrived + [row["step"] for row in cli.json("sync", store, copy)] == [1, 2, 3, 4, 5, 6]
    cli("verify", copy)


def steps(cli, store, run="r"):
    return [row["step"] for row in cli.json("ls", store, run)]


def test_named_checkpoints_are_archived_without_their_policy(cli, store, add, tmp_path):
    archive = tmp_path / "archive"
    add("r@1")
    cli("policy", store, "r", "--keep-last=1")
    for step in (2, 3):
        add(f"r@{step}")
        cli("sync", store, archive, f"r@{step}")
    assert (steps(cli, store), steps(cli, archive)) == ([3], [2, 3])
    assert cli.json("policy", archive) == []


def test_the_destinations_policy_applies_only_with_prune(cli, store, add, tmp_path):
    copy = tmp_path / "copy"
    add("r@1")
    cli("policy", store, "r", "--keep-last=1")
    for step in (2, 3):
        add(f"r@{step}")
        cli("sync", store, copy)
    assert steps(cli, copy) == [2, 3]
    rows = cli.json("sync", store, copy, "--prune")
    assert [(row["action"], row["step"]) for row in rows] == [("removed", 2)]
    assert steps(cli, copy) == [3]


def test_a_removed_checkpoint_comes_back_only_when_it_is_named(cli, store, add, tmp_path):
    archive = tmp_path / "archive"
    add("r@1", loss=0.5)
    add("r@2")
    cli("sync", store, archive)
    cli("rm", store, "r@1")
    assert [row["action"] for row in cli.json("sync", archive, store)] == ["skipped"]
    assert [row["action"] for row in cli.json("sync", archive, store, "r@1")] == ["restored"]
    assert essentials(cli, store) == essentials(cli, archive)
    cli("verify", store)


def test_an_unrelated_run_of_the_same_name_needs_another(
    cli, store, add, make_safetensors, tmp_path
):
    laptop = tmp_path / "laptop"
    add("r@1000")
    cli("import", make_safetensors(seed=1), laptop, "r@1")
    assert "--as" in cli.fails("sync", laptop, store)
    assert [row["run"] for row in cli.json("ls", store)] == ["r"]
    cli("sync", laptop, store, "r", "--as", "trial")
    cli("import", make_safetensors(seed=2), laptop, "r@2")
    cli("sync", laptop, store, "r", "--as", "trial")
    assert (steps(cli, store), steps(cli, store, "trial")) == ([1000], [1, 2])
    cli("export", store, "trial@2", tmp_path / "out.safetensors")
    original = (tmp_path / "model-2.safetensors").read_bytes()
    assert (tmp_path / "out.safetensors").read_bytes() == original


def test_a_first_sync_that_was_cut_short_still_brings_the_policy(
    cli, store, add, s3_store, s3_proxy
):
    add("r@1")
    add("r@2")
    cli("policy", store, "r", "--keep-last=2")
    outage = s3_proxy.on("PUT .*/root", error(403, "AccessDenied"), times=math.inf, skip=1)
    cli.fails("sync", store, s3_store)
    assert steps(cli, s3_store) == [1]
    outage.times = 0
    cli("sync", store, s3_store)
    assert steps(cli, s3_store) == [1, 2]
    assert cli.json("policy", s3_store) == cli.json("policy", store)
