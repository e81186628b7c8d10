"""What each command does to a store, and what it prints."""

import json
import math
import re
from datetime import datetime, timezone

import numpy as np
import pytest
from safetensors.numpy import load_file

MODEL_BYTES = 4 * (256 * 64 + 64 * 64 + 64)


def steps(cli, store, *args):
    return [row["step"] for row in cli.json("ls", store, *args)]


def test_import_reports_its_saving(cli, store, make_safetensors):
    text = cli("import", make_safetensors(seed=1), store, "sft@1").stdout
    (row,) = cli.json("ls", store)
    assert f"Imported sft@1 ({row['id'][:12]})" in text
    assert f"{row['logical_bytes'] / 1000:.1f} kB logical" in text
    assert f"{row['new_bytes'] / 1000:.1f} kB added" in text
    assert f"{100 - 100 * row['new_bytes'] / row['logical_bytes']:.1f}% saved" in text


def test_import_counts_what_was_stored_already(add):
    first, second = add("sft@1"), add("sft@2")
    assert 0.1 < first["saving"] < 0.2
    assert second["saving"] == 1 - second["new_bytes"] / second["logical_bytes"] > 0.75
    assert second["reused_bytes"] >= 4 * 256 * 64


def test_no_compress_stores_the_bytes_as_they_are(add):
    assert add("sft@1", "--no-compress")["new_bytes"] >= MODEL_BYTES


def test_min_free_refuses_an_import(cli, store, add, make_safetensors):
    add("sft@1", "--min-free", "1.5 KiB")
    assert "free" in cli.fails("import", make_safetensors(), store, "sft@2", "--min-free=900PB")
    assert steps(cli, store) == [1]


def test_a_step_is_replaced_only_on_request(cli, store, add, make_safetensors):
    old = add("sft@1")
    assert "overwrite" in cli.fails("import", make_safetensors(), store, "sft@1")
    new = add("sft@1", "--overwrite")
    assert [row["id"] for row in cli.json("ls", store)] == [new["id"]] != [old["id"]]


@pytest.mark.parametrize("flag", ["--meta={bad", "--tag=latest", "--tag=12", "--metric=a\nb=1"])
def test_a_refused_import_leaves_no_store(cli, store, make_safetensors, flag):
    cli.fails("import", make_safetensors(), store, "sft@1", flag)
    assert not store.exists()


def test_import_warns_if_the_policy_removes_it_at_once(cli, store, add, make_safetensors):
    cli("policy", store, "sft", "--keep-last", 1)
    add("sft@2")
    assert "sft@1, so it is removed" in cli("import", make_safetensors(), store, "sft@1").stderr
    assert steps(cli, store) == [2]


def test_export_passes_its_flags_on_and_lists_its_files(cli, store, add, tmp_path):
    made = add("sft@1")
    out = tmp_path / "head.safetensors"
    flags = ["--only", "head.", "--strip", "head.", "--dtype", "fp16"]
    result = cli.json("export", store, "sft", out, *flags)
    assert {name: t.dtype for name, t in load_file(out).items()} == {
        "weight": np.float16,
        "bias": np.float16,
    }
    assert (result["id"], result["bytes"]) == (made["id"], out.stat().st_size)
    assert [file["bytes"] for file in result["files"]] == [result["bytes"]]
    assert str(out) in cli.fails("export", store, "sft", out)
    assert "1 file" in cli("export", store, "sft", out, "--overwrite").stdout
    assert len(load_file(out)) == 3


@pytest.mark.parametrize(("size", "shards"), [("2KiB", 2), ("2kB", 4), ("0.004096MB", 1)])
def test_sizes_are_decimal_or_binary(cli, store, make_safetensors, tmp_path, size, shards):
    source = make_safetensors({name: np.ones(1010, np.uint8) for name in "abcd"})
    cli("import", source, store, "sft@1")
    cli("export", store, "sft", tmp_path / "out", "--max-shard-size", size)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == shards


def test_ls_rows_describe_checkpoints(cli, store, add):
    add("sweep/lr3e-4@100", "--tag=base", '--meta={"lr": 3e-4}', loss=0.5)
    (row,) = cli.json("ls", store)
    assert re.fullmatch("[0-9a-f]{32}", row["id"])
    assert (row["run"], row["step"], row["state"]) == ("sweep/lr3e-4", 100, "live")
    assert (row["metrics"], row["tags"], row["metadata"]) == ({"loss": 0.5}, ["base"], {"lr": 3e-4})
    assert 0 < row["new_bytes"] < MODEL_BYTES <= row["logical_bytes"]
    created = datetime.strptime(row["created_at"], "%Y-%m-%dT%H:%M:%S.%f%z")
    assert abs((datetime.now(timezone.utc) - created).total_seconds()) < 600
    assert row["removed_at"] is None


def test_ls_orders_by_run_and_step_and_narrows(cli, store, add):
    for address in ("b@100", "b@9", "a@1", "b@10"):
        add(address)
    assert steps(cli, store) == [1, 9, 10, 100]
    assert steps(cli, store, "b") == [9, 10, 100]
    assert steps(cli, store, "b@latest") == [100]


def test_ls_says_when_metrics_are_left_out(cli, store, add):
    add("r@1", **dict.fromkeys("abcdefg", 1))
    heading, _, note = cli("ls", store).stdout.splitlines()
    assert heading.split()[-6:] == list("abcdef")
    assert "more metrics" in note


def test_an_empty_store_lists_nothing(cli, store):
    cli("policy", store, "sft", "--keep-last", 1)
    assert cli.json("ls", store) == []
    assert cli("ls", store).stdout == "No checkpoints\n"


def test_show_lists_details_and_entries(cli, store, add):
    made = add("sft@5", "--tag=v1", '--meta={\n "a": [1,2]}', loss=0.1)
    shown = cli.json("show", store, "sft@v1")
    assert shown["id"] == made["id"]
    bias = {"name": "head.bias", "kind": "tensor", "dtype": "F32", "shape": [64], "bytes": 256}
    assert {**bias, "rank": None} in shown["entries"]
    lines = [" ".join(line.split()) for line in cli("show", store, "sft").stdout.splitlines()]
    assert {
        "Checkpoint sft@5",
        f"Id {made['id']}",
        "Metrics loss = 0.1",
        "Tags v1",
        'Metadata {"a": [1, 2]}',
        "embed.weight F32 [256, 64] 65.5 kB",
    } <= set(lines)


def test_every_kind_of_ref_resolves(cli, store, add):
    cli("policy", store, "r", "--keep-best", "loss:min:0")
    first = add("r@1", "--tag=first", loss=3, acc=0.9)
    add("r@2", loss=1, acc=0.1)
    add("r@3", loss=2, acc=0.5)
    refs = {"": 3, "@latest": 3, "@2": 2, "@first": 1, "@best": 2, "@best:acc:max": 1}
    refs["@" + first["id"][:12]] = 1
    assert {ref: cli.json("show", store, "r" + ref)["step"] for ref in refs} == refs


@pytest.mark.parametrize(
    ("args", "listed"),
    [
        (("ls", "stf"), ["stf", "sft", "other"]),
        (("show", "stf@1"), ["stf", "sft", "other"]),
        (("prune", "stf"), ["stf", "sft", "other"]),
        (("policy", "stf"), ["stf", "sft", "other"]),
        (("policy", "stf", "--clear"), ["stf", "sft", "other"]),
        (("show", "sft@7"), ["7", "100", "200"]),
        (("rm", "sft@relaese"), ["relaese", "release"]),
        (("show", "sft@best:los:min"), ["los", "val_loss"]),
    ],
)
def test_an_unknown_name_lists_what_exists(cli, store, add, args, listed):
    add("sft@100", "--tag=release", val_loss=1)
    add("sft@200", val_loss=2)
    add("other@1")
    message = cli.fails(args[0], store, *args[1:]).replace(str(store), "")
    assert set(listed) <= set(re.findall(r"\w+", message))


def test_diff_names_the_tensors_that_changed(cli, store, add):
    add("r@1")
    add("r@2")
    rows = cli.json("diff", store, "r@1", "r@2")
    changes = {row["name"]: row["change"] for row in rows if row["kind"] == "tensor"}
    assert changes == {"embed.weight": "same", "head.weight": "changed", "head.bias": "changed"}
    text = cli("diff", store, "r@1", "r@2").stdout
    assert "head.weight" in text and "embed.weight" not in text
    assert f"differ: {sum(row['change'] != 'same' for row in rows)} of {len(rows)}" in text
    assert "embed.weight" in cli("diff", store, "r@1", "r@2", "--all").stdout
    assert cli("diff", store, "r@1", "r@1").stdout.startswith("Entries that differ: 0 of")


def test_du_gives_each_run_and_the_whole_store(cli, store, add):
    made = [add("a@1"), add("a@2"), add("b@3")]
    a, b, whole = cli.json("du", store)
    assert [(r["run"], r["checkpoints"]) for r in (a, b, whole)] == [("a", 2), ("b", 1), (None, 3)]
    assert whole["logical_bytes"] == sum(row["logical_bytes"] for row in made)
    assert 0 < b["shared_bytes"] < b["stored_bytes"] < whole["stored_bytes"] < 2 * MODEL_BYTES
    total = cli("du", store).stdout.splitlines()[-1].split()
    assert total[:5] == ["(whole", "store)", "3", f"{whole['logical_bytes'] / 1000:.0f}", "kB"]
    files = [path for path in store.rglob("*") if path.is_file() and ".ckpt-" not in str(path)]
    assert whole["disk_bytes"] == sum(path.stat().st_size for path in files)
    assert total[-2:] == [f"{whole['disk_bytes'] / 1000:.0f}", "kB"]


@pytest.mark.parametrize("lost", ["06", "0[56]"], ids=["open", "unknown"])
def test_du_names_a_held_save_as_rm_takes_it(cli, store, add, lost):
    add("b@1")
    add("b@2")
    held = add("a@7")
    for record in store.glob(f"log/*/*/{lost}"):
        record.unlink()
    a, b, whole = cli.json("du", store)
    assert (a["run"], a["held_saves"], b["held_saves"]) == ("a", f"7:{held['id']}", None)
    assert 0 < a["held_bytes"] == a["disk_bytes"] == whole["held_bytes"]

    line = cli("du", store).stdout.splitlines()[-1]
    assert line.startswith("Held: step 7 of a")
    assert cli("rm", store, line.split()[-1]).stdout.startswith("Removed the held save")
    assert not list(store.glob(f"saves/{held['id']}/*"))
    assert "Held" not in cli("du", store).stdout
    cli("verify", store)


def test_metric_adds_and_replaces(cli, store, add):
    add("r@1", loss=1)
    changed = cli.json("metric", store, "r@1", "loss=-2.5e-3", "pass@k=1/f1:macro=.5")
    assert changed["metrics"] == {"loss": -0.0025, "pass@k=1/f1:macro": 0.5}
    assert cli("metric", store, "r", "x=1").stdout.startswith("Set 1 metric on r@1")


def test_metric_reports_the_checkpoint_that_was_best_before_it(cli, store, add):
    add("r@1", loss=1)
    add("r@2", loss=2)
    assert cli.json("metric", store, "r@best:loss:min", "loss=9")["step"] == 1


def test_doubles_print_in_their_shortest_form(cli, store, add):
    values = [0.1, 1 / 3, 0.1 + 0.2, 100.0, -0.0, 5e-324, 1.7976931348623157e308, 1e-7, 1e23]
    add("r@1", **{f"m{i}": value for i, value in enumerate(values)})
    (row,) = json.loads(cli("ls", store, "--json").stdout, parse_float=str)
    assert list(row["metrics"].values()) == [repr(value) for value in values]


def test_values_that_are_not_finite_are_strings_in_json(cli, store, add):
    metrics = add("r@1", a=math.nan, b=math.inf, c=-math.inf)["metrics"]
    assert metrics == {"a": "NaN", "b": "Infinity", "c": "-Infinity"}
    assert cli("ls", store).stdout.split()[-3:] == ["NaN", "Infinity", "-Infinity"]


def test_metadata_keeps_its_numbers_and_text(cli, store, add):
    metadata = {"seed": 2**128 - 1, "path": 'C:\\ "a , b":\\', "nul": "\0", "名": [0.1, None, {}]}
    add("r@1", "--meta", json.dumps(metadata, indent=2, ensure_ascii=False))
    assert cli.json("ls", store)[0]["metadata"] == metadata


def test_a_tag_moves_and_comes_off(cli, store, add):
    add("r@1")
    add("r@2")
    assert cli.json("tag", store, "r@1", "release")["tags"] == ["release"]
    assert "release now names r@2" in cli("tag", store, "r@2", "release").stdout
    assert [row["tags"] for row in cli.json("ls", store)] == [[], ["release"]]
    assert cli.json("tag", store, "r@release", "release", "--delete")["tags"] == []
    assert "release" in cli.fails("tag", store, "r@2", "release", "--delete")


def test_rm_keeps_the_record_and_wants_a_flag_for_a_tagged_checkpoint(cli, store, add):
    add("r@1", "--tag=release", loss=1)
    add("r@2")
    assert "--tagged" in cli.fails("rm", store, "r@1")
    assert cli.json("rm", store, "r@1", "--tagged")["state"] == "removed"
    assert steps(cli, store) == [2]
    gone = cli.json("ls", store, "--all")[0]
    assert (gone["step"], gone["metrics"]) == (1, {"loss": 1}) and gone["removed_at"]
    assert "removed" in cli("ls", store, "--all").stdout
    assert cli.json("show", store, "r@1")["entries"] == []
    assert cli.json("metric", store, "r@1", "late=2")["metrics"] == {"late": 2, "loss": 1}
    assert "removed" in cli.fails("rm", store, "r@1")


def test_attachments_outlive_the_weights(cli, store, add, tmp_path):
    results = tmp_path / "results"
    (results / "samples").mkdir(parents=True)
    (results / "samples" / "0.txt").write_text("a cat")
    cli("policy", store, "r", "--keep-last", 1)
    add("r@1")
    assert cli.json("attach", store, "r@1", results)["attachments"] == ["results"]
    add("r@2")
    cli("gc", store)
    assert steps(cli, store) == [2]
    assert "Attached late to r@1" in cli("attach", store, "r@1", results, "--name", "late").stdout

    listed = cli.json("show", store, "r@1", "--attachment", "results")["entries"]
    assert [entry["name"] for entry in listed if entry["kind"] == "file"] == ["samples/0.txt"]
    cli("export", store, "r@1", tmp_path / "back", "--attachment", "results")
    assert (tmp_path / "back" / "samples" / "0.txt").read_text() == "a cat"
    assert cli.json("rm", store, "r@1", "--attachment", "results")["attachments"] == ["late"]
    assert "late" in cli.fails("export", store, "r@1", tmp_path / "no", "--attachment", "results")


def rules(rows):
    return [(row["metric"], row["count"], row["from_step"]) for row in rows]


def test_policy_is_set_printed_replaced_and_cleared(cli, store):
    flags = ["--keep-last=3", "--keep-best=eval/pass@1:min:k=2:max:4:500", "--keep-every=1000"]
    flags += ["--keep-younger=1.5h", "--hold=f1:macro", "--hold-from=7"]
    stored = cli.json("policy", store, "r", *flags)
    assert [(metric, count or 0, step or 0) for metric, count, step in rules(stored)] == [
        (None, 3, 0),
        ("eval/pass@1:min:k=2", 4, 500),
        (None, 1000, 0),
        (None, 5400, 0),
        ("f1:macro", 0, 7),
    ]
    assert cli.json("policy", store, "r") == cli.json("policy", store) == stored
    text = cli("policy", store, "r").stdout
    assert all(row["rule"] in text for row in stored)
    assert [row["count"] for row in cli.json("policy", store, "r", "--keep-last=9")] == [9]
    assert "No rules" in cli("policy", store, "r", "--clear").stdout
    assert cli.json("policy", store, "r") == []


@pytest.mark.parametrize("bad", ["--keep-best=loss:least:1", "--hold=", "--keep-best=a\nb:min:1"])
def test_a_bad_policy_is_refused_whole(cli, store, bad):
    assert cli("policy", store, "r", "--keep-last=1", bad, status=None).returncode in (1, 2)
    assert not store.exists()
    before = cli.json("policy", store, "r", "--keep-last=5")
    assert cli("policy", store, "r", "--keep-last=1", bad, status=None).returncode in (1, 2)
    assert cli.json("policy", store, "r") == before


def test_prune_says_which_rule_keeps_each_checkpoint(cli, store, add):
    for step, loss in enumerate([5, 1, 4, 3, 2], start=1):
        add(f"r@{step}", loss=loss)
    cli("tag", store, "r@1", "first")
    last, best = cli.json("policy", store, "r", "--keep-last=1", "--keep-best=loss:min:1")
    plan = {row["step"]: row["kept_by"] for row in cli.json("prune", store, "--dry-run")}
    assert "tag" in plan[1] and best["rule"] in plan[2] and last["rule"] in plan[5]
    assert plan[3] is plan[4] is None
    text = cli("prune", store, "r", "--dry-run").stdout
    assert best["rule"] in text and text.endswith("Would remove 2 of 5 checkpoints\n")
    assert steps(cli, store) == [1, 2, 3, 4, 5]
    assert cli("prune", store).stdout.endswith("Removed 2 of 5 checkpoints\n")
    assert steps(cli, store) == [1, 2, 5]


def test_a_misspelt_best_metric_removes_nothing_and_warns(cli, store, add):
    add("r@1", val_loss=1)
    add("r@2", val_loss=2)
    cli("policy", store, "r", "--keep-best", "val_los:min:1")
    warnings = cli("prune", store).stderr
    assert warnings.startswith("chunkpoint: warning: ") and "val_los" in warnings
    assert steps(cli, store) == [1, 2]


def test_hold_keeps_checkpoints_until_their_metric_arrives(cli, store, add):
    cli("policy", store, "r", "--keep-last=1", "--keep-best=acc:max:1", "--hold=acc")
    for step in (1, 2, 3):
        add(f"r@{step}")
    assert steps(cli, store) == [1, 2, 3]
    cli("metric", store, "r@1", "acc=0.9")
    cli("metric", store, "r@2", "other=1")
    assert steps(cli, store) == [1, 2, 3]
    assert cli.json("metric", store, "r@2", "acc=0.5")["state"] == "removed"
    assert steps(cli, store) == [1, 3]
