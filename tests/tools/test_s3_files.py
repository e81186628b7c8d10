"""Import, attach and export with plain objects on a real S3 server."""

import math
import re
import threading

import numpy as np
import pytest
from model_files import (
    INDEX,
    by_hand,
    described,
    files_of,
    frozen,
    sharded_model,
    tensors_in,
    values,
    write,
    write_folder,
)
from support.s3_proxy import error

ALWAYS = math.inf


class Place:
    """A prefix in the bucket, as another client sees it."""

    def __init__(self, server, address):
        self.client, self.bucket, self.address = server.client(), server.bucket, address
        self.prefix = address.split("/", 3)[3] + "/"

    def put(self, files):
        for name, data in files.items():
            self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=data)

    def files(self):
        listing = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix)
        keys = [item["Key"] for item in listing.get("Contents", [])]
        bodies = {key: self.client.get_object(Bucket=self.bucket, Key=key)["Body"] for key in keys}
        return {key.removeprefix(self.prefix): body.read() for key, body in bodies.items()}

    def open_uploads(self):
        uploads = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [each["Key"] for each in uploads if each["Key"].startswith(self.prefix)]


@pytest.fixture
def place(s3_server, s3_store):
    return Place(s3_server, s3_store)


@pytest.fixture
def model(tmp_path):
    extras = {"a b+%20/é.txt": "text", "empty": "", "log.bin": values(0, 400_000).tobytes()}
    return write_folder(tmp_path / "model", {**sharded_model(), **extras})


def test_a_prefix_is_a_folder(cli, store, place, model, tmp_path):
    place.put({f"m/{name}": data for name, data in files_of(model).items()})
    place.put({"m2/other": b"no part of it", "m/marker/": b""})
    cli("import", f"{place.address}/m", store, "m@0")
    cli("export", store, "m", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(model)

    cli("import", f"{place.address}/m/{INDEX}", store, "index@0")
    cli("export", store, "index", tmp_path / "index")
    assert len(files_of(tmp_path / "index")) == 3

    cli("attach", store, "m", f"{place.address}/m/a b+%20/é.txt")
    cli("export", store, "m", tmp_path / "note.txt", "--attachment", "é.txt")
    assert (tmp_path / "note.txt").read_text() == "text"


def test_a_store_inside_the_prefix_is_left_out(cli, place):
    place.put({"a.txt": b"a"})
    inner = f"{place.address}/store"
    cli("import", place.address, inner, "m@0")
    done = cli("import", place.address, inner, "m@1")
    assert "it is the store" in done.stderr
    assert len({row["logical_bytes"] for row in cli.json("ls", inner)}) == 1
    assert "the store itself" in cli.fails("import", inner, inner, "m@2")


def test_sources_that_are_absent_or_bad_are_named(cli, store, place, model):
    assert "has no file or folder m" in cli.fails("import", f"{place.address}/m", store, "m@0")
    assert "bucket" in cli.fails("import", "s3://no-such-bucket/m.safetensors", store, "m@0")
    assert "no backend serves gs://" in cli.fails("import", "gs://bucket/m", store, "m@0")
    assert "lost a slash" in cli.fails("import", "s3:/bucket/m", store, "m@0")
    place.put({INDEX: (model / INDEX).read_bytes()})
    assert "which is missing" in cli.fails("import", f"{place.address}/{INDEX}", store, "m@0")
    assert not store.exists()


def test_a_folder_is_exported_and_replaced_only_on_request(cli, store, place, model):
    cli("import", model, store, "m@0")
    place.put({"unrelated.txt": b"stays"})
    cli("export", store, "m", place.address)
    before = place.files()
    assert before == {**files_of(model), "unrelated.txt": b"stays"}

    again = ("export", store, "m", f"{place.address}/", "--max-shard-size", "1GB")
    assert "already exists" in cli.fails(*again)
    assert place.files() == before
    cli(*again, "--overwrite")
    assert [name for name in place.files() if "safetensors" in name] == ["model.safetensors"]

    cli("import", model / "model-00001-of-00002.safetensors", store, "part@0")
    line = cli.fails("export", store, "part", place.address, "--max-shard-size", "64")
    assert "would be taken for the exported weights" in line


def test_a_file_of_many_parts_and_windows_equals_a_local_export(cli, store, place, tmp_path):
    rng = np.random.default_rng(0)
    count = 17 << 20  # as F64, more than one window
    header = {"odd": described("F4", [6], 0, 3), "w": described("F16", [count], 3, 3 + 2 * count)}
    numbers = np.resize(rng.standard_normal(1_000_003).astype("float16"), count)
    source = write(tmp_path / "in.safetensors", by_hand(header, b"abc" + numbers.tobytes()))
    cli("import", source, store, "m@0")
    cli("export", store, "m", f"{place.address}/same.safetensors")
    cli("export", store, "m", f"{place.address}/wide.safetensors", "--dtype", "f64")
    got = place.files()
    assert got["same.safetensors"] == source.read_bytes()
    assert got["wide.safetensors"].endswith(numbers.astype("float64").tobytes() + b"abc")
    assert "already exists" in cli.fails("export", store, "m", f"{place.address}/same.safetensors")


def test_reads_are_merged_and_overlap(cli, store, place, s3_proxy, tmp_path):
    tensors = {f"t{n}": values(n, 20_000) for n in range(300)}
    place.put({"m.safetensors": write(tmp_path / "m.safetensors", tensors).read_bytes()})
    all_blocks = threading.Barrier(3, timeout=30)

    def once_all_are_asked_for(request):
        all_blocks.wait()
        return s3_proxy.forward(request)

    s3_proxy.on("GET .*m.safetensors", once_all_are_asked_for, times=3, skip=3)
    cli("import", f"{place.address}/m.safetensors", store, "m@0")
    assert len(s3_proxy.seen("GET")) == 7  # the size, two versions, the header, three blocks
    cli("export", store, "m", tmp_path / "out.safetensors")
    assert tensors_in(tmp_path / "out.safetensors") == frozen(tensors)


@pytest.mark.parametrize(("before", "after"), [(1000, 500), (1000, 2000), (9 << 20, 9 << 20)])
def test_an_object_that_changes_during_an_import_fails_it(
    cli, store, place, s3_proxy, before, after
):
    def replace_before_data_is_read(request):
        if request.headers["range"] != "bytes=0-0":
            place.put({"data": b"\1" * after})
        return s3_proxy.forward(request)

    place.put({"data": bytes(before)})
    s3_proxy.on("GET", replace_before_data_is_read, times=ALWAYS)
    assert "changed while" in cli.fails("import", f"{place.address}/data", store, "m@0")


@pytest.mark.parametrize("step", ["PUT .*partNumber", "POST .*uploadId", "PUT .*index.json"])
def test_a_failed_export_leaves_nothing(cli, store, place, model, s3_proxy, step):
    cli("import", model, store, "m@0")
    s3_proxy.on(step, error(403, "AccessDenied"), times=ALWAYS)
    assert place.address in cli.fails("export", store, "m", place.address)
    assert not place.files() and not place.open_uploads()


@pytest.fixture(params=["kept", "ignored", "refused"])
def conditions(request, s3_proxy):
    """What the server does with If-None-Match. Gives the function that answers so."""
    how = request.param

    def answer(sent):
        if how == "refused" and "if-none-match" in sent.headers:
            return error(501, "NotImplemented")
        return s3_proxy.forward(sent, without="if-none-match" if how == "ignored" else "")

    return answer


def test_an_export_needs_no_conditional_writes(cli, store, place, model, s3_proxy, conditions):
    cli("import", model, store, "m@0")
    s3_proxy.on("", conditions, times=ALWAYS)
    cli("export", store, "m", place.address)
    assert place.files() == files_of(model) and not s3_proxy.seen("PUT .*probe")
    assert "already exists" in cli.fails("export", store, "m", place.address)


@pytest.mark.parametrize("name", ["config.json", "log.bin"], ids=["whole", "in parts"])
def test_an_object_that_appears_meanwhile_is_not_replaced(
    cli, store, place, model, s3_proxy, conditions, name
):
    def get_there_first(request):
        place.put({name: b"theirs"})
        return s3_proxy.forward(request)

    cli("import", model, store, "m@0")
    s3_proxy.on("PUT .*partNumber", get_there_first)
    s3_proxy.on("", conditions, times=ALWAYS)
    assert name in cli.fails("export", store, "m", place.address)
    assert place.files() == {name: b"theirs"}


def test_a_condition_keeps_an_object_that_appears_after_the_last_look(
    cli, store, place, model, s3_proxy
):
    def get_there_first(request):
        place.put({"log.bin": b"theirs"})
        return s3_proxy.forward(request)

    cli("import", model, store, "m@0")
    s3_proxy.on("POST .*log.bin.uploadId", get_there_first)
    assert "log.bin" in cli.fails("export", store, "m", place.address)
    assert place.files() == {"log.bin": b"theirs"}


def test_an_export_aborts_only_the_old_uploads_of_its_files(cli, store, place, s3_proxy, tmp_path):
    def backdate(request):
        reply = s3_proxy.forward(request)
        reply.body = re.sub(rb"<Initiated>\d{4}", b"<Initiated>2001", reply.body)
        return reply

    cli("import", write(tmp_path / "m.safetensors", {"w": values(1, 1 << 19)}), store, "run@1")
    keys = [place.prefix + name for name in ("another", "model.safetensors")]
    for key in keys:
        place.client.create_multipart_upload(Bucket=place.bucket, Key=key)
    cli("export", store, "run", place.address)
    assert sorted(place.open_uploads()) == keys
    s3_proxy.on("^GET .*uploads", backdate, times=ALWAYS)
    cli("export", store, "run", place.address, "--overwrite")
    assert place.open_uploads() == keys[:1]


def test_a_second_import_of_a_run_compares_the_objects(cli, store, place, tmp_path):
    def action(**options):
        return cli.json("import", place.address, store, "run", **options)["folders"][0]["action"]

    data = write(tmp_path / "m.safetensors", {"w": values(1, 3 << 20)}).read_bytes()
    place.put({"step_1/model.safetensors": data})
    assert [action(), action()] == ["imported", "present"]
    place.put({"step_1/model.safetensors": data[:-4] + bytes(4)})
    assert action(status=1) == "skipped"
