"""Bad sources get one line that names the file and the cause, and leave the store alone."""

import os
import struct

import pytest
from model_files import (
    INDEX,
    POINTER,
    by_hand,
    described,
    index_of,
    tree,
    values,
    write,
    write_folder,
)

GOOD = by_hand({"w": described("U8", [4], 0, 4)}, b"1234")
PAGE = "\n<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>"
BYTE = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'

BAD_FILES = {
    "the file is empty": b"",
    "truncated: 5 bytes": GOOD[:5],
    "truncated: the header needs": GOOD[:20],
    "truncated: its tensors need": GOOD[:-1],
    "1 trailing bytes": GOOD + b"5",
    "malformed JSON": by_hand('{"w": {"dtype": U8}}'),
    "not a safetensors file": b"plain text that is long enough",
    "a zip archive": b"PK\3\4\0\0\x08\x08" + bytes(60),
    "'a' and 'b' overlap": by_hand(
        {"a": described("U8", [3], 0, 3), "b": described("U8", [2], 2, 4)}, b"1234"
    ),
    "a hole of 2 bytes": by_hand({"a": described("U8", [2], 2, 4)}, b"1234"),
    "duplicate key 'w'": by_hand(f'{{"w":{BYTE},"w":{BYTE}}}', b"1"),
    "shape overflows": by_hand({"w": described("F32", [1 << 62, 4], 0, 0)}),
    "limit of 2^52 elements": by_hand({"w": described("U8", [1 << 55, 0], 0, 0)}),
    "needs 8 bytes, but its range holds 4": by_hand({"w": described("F32", [2], 0, 4)}, b"1234"),
    "unknown dtype 'Q4_K'": by_hand({"w": described("Q4_K", [4], 0, 4)}, b"1234"),
    "33 dimensions": by_hand({"w": described("U8", [1] * 33, 0, 1)}, b"1"),
    "limit of 4096 bytes": by_hand({"w" * 4097: described("U8", [1], 0, 1)}, b"1"),
    "limit of 100 MB": struct.pack("<Q", 100_000_001) + b"{" + bytes(60),
    "git lfs pull": POINTER,
    "an HTML page": PAGE,
}

BAD_INDEXES = {
    "names shard 'gone.safetensors', which is missing": index_of({"w": "gone.safetensors"}),
    "puts tensor 'x' in shard 'a.safetensors', which lacks it": index_of({"x": "a.safetensors"}),
    "'../outside.safetensors' is outside": index_of({"w": "../outside.safetensors"}),
    "'/outside.safetensors' is outside": index_of({"w": "/outside.safetensors"}),
    "is missing or empty": "{}",
    "malformed JSON": index_of({"w": "a.safetensors"})[:-3],
    "not UTF-8": index_of({"w": "a.safetensors"}).encode("utf-16"),
    "git lfs pull": POINTER,
    "an HTML page": PAGE,
}


@pytest.fixture
def refusal(cli, store):
    def run(source, *flags):
        line = cli.fails("import", source, store, "run@1", *flags)
        assert not store.exists()
        return line

    return run


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_safetensors_file(refusal, tmp_path, cause):
    path = write(tmp_path / "model" / "m.safetensors", BAD_FILES[cause])
    for source in (path, path.parent):
        _, named, rest = refusal(source).partition(str(path))
        assert named and cause in rest


@pytest.mark.parametrize("cause", BAD_INDEXES)
def test_a_bad_index(refusal, tmp_path, cause):
    write(tmp_path / "outside.safetensors", GOOD)
    folder = write_folder(tmp_path / "model", {INDEX: BAD_INDEXES[cause], "a.safetensors": GOOD})
    for source in (folder, folder / INDEX):
        _, named, rest = refusal(source).partition(str(folder / INDEX))
        assert named and cause in rest


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {
                INDEX: index_of({"w": "a.safetensors", "x": "b.safetensors"}),
                "a.safetensors": {"w": values(1)},
                "b.safetensors": {"w": values(2), "x": values(3)},
            },
            "b.safetensors: tensor 'w' is also in shard a.safetensors",
        ),
        (
            {
                INDEX: index_of({"w": "a.safetensors"}),
                "old.safetensors.index.json": index_of({"w": "a.safetensors"}),
                "a.safetensors": GOOD,
            },
            "'a.safetensors', which belongs to another index",
        ),
        (
            {"model.safetensors": {"vae/w": values(1)}, "vae/model.safetensors": GOOD},
            "would both give tensor 'vae/w'",
        ),
        ({"pytorch_model.bin": POINTER}, "pytorch_model.bin is a Git LFS pointer"),
        ({"last.CKPT": PAGE}, "last.CKPT is an HTML page"),
    ],
)
def test_a_folder_whose_weights_are_in_doubt(refusal, tmp_path, files, cause):
    assert cause in refusal(write_folder(tmp_path / "model", files))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("nowhere"), "is a dangling symbolic link"),
        (lambda path: path.symlink_to(path.name), "is a loop"),
        (lambda path: path.symlink_to(".."), "makes a loop"),
        (os.mkfifo, "is a pipe"),
    ],
)
def test_what_is_neither_file_nor_folder(refusal, tmp_path, make, cause):
    folder = write_folder(tmp_path / "model", {"sub/config.json": "{}"})
    make(folder / "sub" / "odd")
    assert f"{folder}/sub/odd {cause}" in refusal(folder, "--raw")


def test_a_source_with_nothing_in_it(refusal, tmp_path):
    (tmp_path / "hollow" / "sub").mkdir(parents=True)
    assert "hollow/ is an empty folder" in refusal(tmp_path / "hollow")
    assert "absent: No such file" in refusal(tmp_path / "absent")


def test_an_oversized_index_is_refused_unread(refusal, tmp_path):
    os.truncate(write(tmp_path / INDEX, "{"), 1 << 36)
    assert "limit of 100 MB" in refusal(tmp_path / INDEX)


def test_a_refusal_changes_nothing_in_an_existing_store(cli, store, add, tmp_path):
    add("run@1")
    before = tree(store)
    files = {"a.safetensors": GOOD, "z.safetensors": GOOD[:-1]}
    assert "truncated" in cli.fails("import", write_folder(tmp_path / "m", files), store, "run@2")
    assert tree(store) == before
