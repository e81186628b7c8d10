"""The stated limits, as the command meets them: input at one is kept, and past it is refused.

Those of one tensor are in test_import_refusals.py."""

import json
import os

import pytest
from model_files import INDEX, by_hand, described, index_of, tensors_in, write, write_folder

BYTE = described("U8", [1], 0, 1)


@pytest.fixture
def weights(tmp_path):
    return write(tmp_path / "m.safetensors", by_hand({"w": BYTE}, b"1"))


def test_a_label_has_up_to_256_bytes(cli, store, weights):
    def commands(label):
        yield "import", weights, store, f"{label}@1"
        yield "metric", store, f"{longest}@1", f"{label}=1"
        yield "tag", store, f"{longest}@1", label
        yield "attach", store, f"{longest}@1", weights, "--name", label
        yield "policy", store, longest, "--keep-best", f"{label}:min:1"

    longest = "é" * 128
    for fits, too_long in zip(commands(longest), commands(longest + "x"), strict=True):
        cli(*fits)
        assert "limit of 256 bytes" in cli.fails(*too_long)
    [row] = cli.json("ls", store, f"{longest}@best")
    assert [row["run"]] == list(row["metrics"]) == row["tags"] == row["attachments"] == [longest]


@pytest.mark.unsanitized
def test_a_call_takes_10000_metrics_or_tags_and_256_rules(cli, store, weights):
    importing = ("import", weights, store, "run@1")
    metrics = [f"--metric=m{n:05}=1" for n in range(10_001)]
    assert "10001 metrics are past the limit of 10000" in cli.fails(*importing, *metrics)
    tags = [f"--tag=t{n}" for n in range(10_001)]
    assert "10001 tags are past the limit of 10000" in cli.fails(*importing, *tags)
    assert len(cli.json(*importing, *metrics[1:])["metrics"]) == 10_000
    rules = [f"--keep-best=m{n}:min:1" for n in range(257)]
    assert "257 rules are past the limit of 256" in cli.fails("policy", store, "run", *rules)
    assert len(cli.json("policy", store, "run", *rules[1:])) == 256


def test_a_step_is_below_two_to_the_63(cli, store, weights):
    assert cli.json("import", weights, store, f"run@{2**63 - 1}")["step"] == 2**63 - 1
    assert "2^63 - 1" in cli.fails("import", weights, store, f"run@{2**63}", status=2)


@pytest.mark.unsanitized
def test_a_file_has_up_to_200000_tensors(cli, store, tmp_path):
    empty = json.dumps(described("U8", [0], 0, 0), separators=(",", ":"))
    members = "".join(f'"{n}":{empty},' for n in range(200_001))
    path = write(tmp_path / "m.safetensors", by_hand("{" + members + "never read"))
    line = cli.fails("import", path, store, "run@1")
    assert "limit of 200000" in line and "shards" in line


@pytest.mark.unsanitized
def test_20_mb_of_names_end_a_shard_and_are_refused_for_one_file(cli, store, tmp_path):
    count = 20_000_000 // (4096 + 8) + 1
    names = [f"{n:04}".ljust(4096, "w") for n in range(count)]
    empty = described("U8", [0], 0, 0)
    shards = {"a.safetensors": names[:1], "b.safetensors": names[1:]}
    files = {file: by_hand(dict.fromkeys(held, empty)) for file, held in shards.items()}
    files[INDEX] = index_of({held[0]: file for file, held in shards.items()})
    cli("import", write_folder(tmp_path / "m", files), store, "run@1")
    assert "limit of 20 MB" in cli.fails("export", store, "run", tmp_path / "one.safetensors")
    cli("export", store, "run", tmp_path / "out", "--max-shard-size", "1GB")
    assert list(tensors_in(tmp_path / "out/model-00002-of-00002.safetensors")) == names[-1:]


@pytest.mark.unsanitized
def test_a_header_has_up_to_100000_keys_of_metadata(cli, store, tmp_path):
    def noted(count):
        header = {"__metadata__": dict.fromkeys(range(count), ""), "w": BYTE}
        return write(tmp_path / "m.safetensors", by_hand(header, b"1"))

    cli("import", noted(100_000), store, "run@1")
    assert "limit of 100000" in cli.fails("import", noted(100_001), store, "run@2")


@pytest.mark.unsanitized
def test_the_headers_of_one_import_have_up_to_128_mb(cli, store, tmp_path):
    first = write(tmp_path / "m/a.safetensors", by_hand("{}".ljust(28_000_001)))
    second = write(tmp_path / "m/b.safetensors", (100_000_000).to_bytes(8, "little") + b"{")
    os.truncate(second, 100_000_008)
    line = cli.fails("import", first.parent, store, "run@1")
    assert "b.safetensors takes the headers and indexes past their limit of 128 MB" in line


def test_a_path_in_a_source_has_up_to_4095_bytes(cli, store, tmp_path, monkeypatch):
    source = tmp_path / "deep"
    for folder in [source, *["d" * 199] * 20]:
        os.mkdir(folder)
        monkeypatch.chdir(folder)
    os.mknod("f" * 95)
    cli("import", source, store, "run@1")
    assert max(len(each["name"]) for each in cli.json("show", store, "run")["entries"]) == 4095
    os.mknod("f" * 96)
    assert "limit of 4095 bytes" in cli.fails("import", source, store, "run@2")


def test_a_trainer_state_has_up_to_64_levels_and_256_mb(cli, store, weights, tmp_path):
    for step, depth in enumerate([64, 65, 1]):
        state = '{"a":' + "[" * depth + "]" * depth + "}"
        files = {"model.safetensors": weights.read_bytes(), "trainer_state.json": state}
        last = write_folder(tmp_path / f"out/checkpoint-{step}", files)
    os.truncate(last / "trainer_state.json", 256_000_001)
    folders = cli.json("import", last.parent, store, "run", status=1)["folders"]
    assert [row["problem"] for row in folders] == [
        None,
        "trainer_state.json: its nesting is past the limit of 64",
        "trainer_state.json is past the limit of 256 MB",
    ]
