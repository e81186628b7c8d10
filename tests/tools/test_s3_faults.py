"""An S3 server that throttles, cuts, stalls, loses replies and bends the protocol."""

import math
import platform
import re
import time
from dataclasses import replace
from email.utils import formatdate

import numpy as np
import pytest
from support.s3_proxy import Reply, error

ALWAYS = math.inf
LIST, RECORD, DATA = r"GET .*list-type=2", r"PUT .*/log/", r"/saves/[^?]*$"
CHECKSUM = "x-amz-checksum-crc32c"


def noise(size):
    return {"noise": np.random.default_rng(0).integers(0, 256, size, dtype=np.uint8)}


@pytest.fixture
def store(s3_store, s3_proxy):
    return s3_store


@pytest.fixture
def steps(cli, store):
    return lambda: [row["step"] for row in cli.json("ls", store)]


@pytest.mark.parametrize(
    "fault",
    [
        error(503, "SlowDown"),
        error(500, "InternalError"),
        error(400, "RequestTimeout"),
        error(400, "KMS.ThrottlingException"),
        error(403, "RequestLimitExceeded"),
        error(200, "InternalError"),
        Reply(429),
        Reply(502, b"<html>Bad gateway"),
        lambda request: None,
    ],
    ids=[
        "503",
        "500",
        "request timeout",
        "throttled 400",
        "throttled 403",
        "inside a 200",
        "429",
        "502",
        "hang up",
    ],
)
def test_passing_errors_are_retried(cli, store, add, s3_proxy, fault):
    add("sft@1")
    kinds = [LIST, RECORD, "PUT .*" + DATA, "GET .*" + DATA, r"PUT .*probe", r"POST .*\?delete"]
    rules = [s3_proxy.on(kind, fault, times=2) for kind in kinds]
    add("sft@2")
    cli("rm", store, "sft@2")
    cli("gc", store)
    cli("verify", store, "sft@1")
    assert [rule.fired for rule in rules] == [2] * len(kinds)


@pytest.mark.parametrize("fault", [error(403, "AccessDenied"), error(404, "NoSuchKey")])
def test_a_put_whose_folder_is_removed_under_it_is_sent_again(cli, store, add, s3_proxy, fault):
    kinds = ["PUT .*probe", "PUT .*chunkpoint.store", RECORD, "PUT .*/root"]
    rules = [s3_proxy.on(kind, fault, times=2) for kind in kinds]
    add("sft@1")
    assert [rule.fired for rule in rules] == [2] * len(kinds)
    cli("verify", store, "sft@1")


def test_a_true_denial_ends_after_a_few_requests(cli, store, add, s3_proxy, make_safetensors):
    add("sft@1")
    writes = s3_proxy.on("PUT ", error(403, "AccessDenied"), times=ALWAYS)
    assert "s3:PutObject" in cli.fails("import", make_safetensors(), store, "sft@2")
    reads = s3_proxy.on("GET ", error(403, "AccessDenied"), times=ALWAYS)
    assert "s3:GetObject" in cli.fails("ls", store)
    assert (writes.fired, reads.fired) == (6, 1)


def test_retry_after_is_honoured(add, steps, s3_proxy):
    add("sft@1")
    times = []

    def throttle_once(request):
        times.append(time.monotonic())
        return s3_proxy.forward(request) if times[1:] else error(429, "Wait", retry_after="1")

    s3_proxy.on("GET .*chunkpoint.store", throttle_once, times=2)
    assert steps() == [1]
    assert times[1] - times[0] >= 0.99


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (error(503, "SlowDown"), "503 SlowDown"),
        (error(403, "AccessDenied"), "s3:ListBucket"),
        (error(200, "InternalError"), "InternalError"),
        (error(404, "NoSuchKey"), "cannot list"),
        (Reply(200), "not a whole"),
        (Reply(200, b"<ListBucketResult><IsTruncated>false</IsTruncated>"), "not a whole"),
        (Reply(200, b"<ListBucketResult/>"), "whether it is whole"),
        (
            Reply(200, b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"),
            "no way to go on",
        ),
    ],
)
def test_a_failed_listing_is_never_an_empty_one(cli, store, add, s3_proxy, fault, words):
    add("sft@1")
    s3_proxy.on(LIST, fault, times=ALWAYS)
    assert words in cli.fails("ls", store, "--timeout=3s")


@pytest.mark.parametrize(
    ("key", "words"), [(rb"<Key>elsewhere/", "outside the store"), (rb"<Key>%zz", "malformed")]
)
def test_a_listing_with_foreign_keys_is_refused(cli, store, add, s3_proxy, key, words):
    add("sft@1")

    def rename(request):
        reply = s3_proxy.forward(request)
        return replace(reply, body=reply.body.replace(b"<Key>", key))

    s3_proxy.on(LIST, rename, times=ALWAYS)
    assert words in cli.fails("ls", store)


def test_a_page_that_is_out_of_order_is_an_error_and_never_passed_over(cli, store, add, s3_proxy):
    add("sft@1")

    def backwards(request):
        if "start-after" in request.query:
            return s3_proxy.forward(request)
        is_first = "continuation-token" not in request.query
        key = request.query["prefix"] + ("b" if is_first else "a")
        page = (
            f"<ListBucketResult><Contents><Key>{key}</Key><Size>1</Size></Contents>"
            f"<IsTruncated>{str(is_first).lower()}</IsTruncated>"
            "<NextContinuationToken>next</NextContinuationToken></ListBucketResult>"
        )
        return Reply(200, page.encode())

    s3_proxy.on(LIST, backwards, times=ALWAYS)
    assert "not in order" in cli.fails("ls", store)


def test_a_listing_goes_on_through_short_pages_and_faults(add, steps, s3_proxy):
    for step in (1, 2, 3):
        add(f"sft@{step}")
    fault = s3_proxy.on("continuation-token", error(503, "SlowDown"), skip=1)
    s3_proxy.on(LIST, lambda request: s3_proxy.forward(request, query={"max-keys": 1}), ALWAYS)
    assert steps() == [1, 2, 3]
    assert fault.fired and len(s3_proxy.seen("continuation-token")) >= 4


@pytest.mark.parametrize("stalls", [False, True])
def test_a_cut_or_stalled_body_is_read_again(cli, store, add, s3_proxy, stalls):
    add("sft@1")

    def halve(request):
        reply = s3_proxy.forward(request)
        return replace(reply, cut_at=len(reply.body) // 2, stalls=stalls)

    rules = [s3_proxy.on(LIST, halve), s3_proxy.on("GET .*" + DATA, halve, skip=1)]
    cli("verify", store, "--timeout=10s")
    assert all(rule.fired for rule in rules)


@pytest.mark.parametrize("how", ["ignored", "shifted", "shortened"])
def test_a_range_that_is_not_kept_never_gives_wrong_bytes(cli, store, add, s3_proxy, tmp_path, how):
    add("sft@1")
    cli("export", store, "sft", tmp_path / "good.safetensors")

    def bend(request):
        first, last = map(int, re.findall(r"\d+", request.headers["range"]))
        if how == "ignored":
            return s3_proxy.forward(request, without="range")
        request.headers["range"] = f"bytes={first + (how == 'shifted')}-{min(last, first + 9)}"
        return s3_proxy.forward(request)

    rule = s3_proxy.on("GET .*" + DATA, bend, times=ALWAYS if how == "ignored" else 3)
    cli("export", store, "sft", tmp_path / "out.safetensors")
    assert rule.fired >= 3
    assert (tmp_path / "out.safetensors").read_bytes() == (
        tmp_path / "good.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("checksums", ["checked", "ignored", "refused"])
def test_a_body_damaged_on_its_way_is_refused_and_sent_again(
    cli, store, s3_proxy, make_safetensors, checksums
):
    statuses = []

    def flip_the_pack_once(request):
        if CHECKSUM in request.headers and checksums == "refused":
            return error(400, "InvalidArgument")
        if CHECKSUM in request.headers and checksums == "ignored":
            return s3_proxy.forward(replace(request, body=request.body[::-1]), without=CHECKSUM)
        if len(request.body) < 2**20 or statuses:
            return s3_proxy.relay(request)
        reply = s3_proxy.relay(replace(request, body=request.body[::-1]))
        statuses.append(reply.status)
        return reply

    s3_proxy.on("PUT ", flip_the_pack_once, times=ALWAYS)
    cli("import", make_safetensors(noise(2**21 + 3)), store, "sft@1")
    assert statuses == [400]
    summed = {CHECKSUM in r.headers for r in s3_proxy.requests if len(r.body) > 2**20}
    assert summed == {checksums == "checked" and platform.machine() == "x86_64"}
    cli("verify", store)


@pytest.mark.parametrize("record", [0, 1], ids=["begin", "commit"])
@pytest.mark.parametrize("instead", [None, error(500, "InternalError")], ids=["hang up", "500"])
def test_a_save_whose_reply_is_lost_succeeds_once(cli, store, add, s3_proxy, record, instead):
    add("sft@1")
    records_per_save = len(s3_proxy.seen(RECORD))
    s3_proxy.requests.clear()
    rule = s3_proxy.on(RECORD, lambda request: s3_proxy.forward(request) and instead, skip=record)
    made = add("sft@2")
    assert rule.fired
    assert len({request.target for request in s3_proxy.seen(RECORD)}) == records_per_save == 2
    assert [row["id"] for row in cli.json("ls", store)][1:] == [made["id"]]
    cli("verify", store)


def test_a_commit_in_doubt_says_so_and_keeps_its_data(cli, store, add, s3_proxy, make_safetensors):
    add("sft@1")

    def apply_and_go_down(request):
        s3_proxy.forward(request)
        s3_proxy.on("", error(500, "InternalError"), times=ALWAYS)
        return error(500, "InternalError")

    s3_proxy.on(RECORD, apply_and_go_down, skip=1)
    refusal = cli.fails("import", make_safetensors(seed=2), store, "sft@2", "--timeout=5s")
    assert re.search("may or may not|unknown", refusal)
    s3_proxy.rules.clear()
    cli("verify", store, "sft@2")


def test_a_conflict_between_conditional_writes_is_retried(add, steps, s3_proxy):
    rule = s3_proxy.on(RECORD, error(409, "ConditionalRequestConflict"), times=2)
    add("sft@1")
    assert rule.fired == 2 and steps() == [1]


@pytest.mark.parametrize("how", ["ignores", "lacks"])
def test_a_server_without_conditional_writes_is_only_read(
    cli, store, add, steps, s3_proxy, make_safetensors, how
):
    add("sft@1")

    def unconditional(request):
        if how == "lacks" and "if-none-match" in request.headers:
            return error(501, "NotImplemented")
        return s3_proxy.forward(request, without="if-none-match")

    s3_proxy.on("PUT ", unconditional, times=ALWAYS)
    s3_proxy.requests.clear()
    for target in (store, store + "/new"):
        refusal = cli.fails("import", make_safetensors(), target, "sft@2")
        assert f"{how} conditional writes" in refusal and "chunkpoint export" in refusal
    written = {request.target for request in s3_proxy.seen("PUT ")}
    assert written == {request.target for request in s3_proxy.seen("DELETE .*probe")}
    assert steps() == [1]


def test_a_server_that_stops_keeping_conditions_with_versioning_is_noticed(
    cli, store, add, steps, s3_proxy, make_safetensors
):
    def versioned(request):
        reply = s3_proxy.forward(request, without="if-none-match")
        reply.headers["x-amz-version-id"] = "1"
        return reply

    add("sft@1")
    s3_proxy.on("PUT ", versioned, times=ALWAYS, skip=2)  # after the probe's two
    assert "ignores conditional writes" in cli.fails("import", make_safetensors(), store, "sft@2")
    assert steps() == [1]


def test_a_limit_on_the_writes_to_one_key_is_waited_out(add, steps, s3_proxy):
    refusals = {}

    def limited(request):
        left = refusals.get(request.target, 0)
        refusals[request.target] = left - 1 if left else 2
        return error(429, "TooManyRequests") if left else s3_proxy.forward(request)

    s3_proxy.on("PUT |DELETE ", limited, times=ALWAYS)
    add("sft@1")
    assert steps() == [1]
    assert len({request.target for request in s3_proxy.seen("PUT .*probe")}) == 1
    assert len(s3_proxy.seen("DELETE .*probe")) == 3


@pytest.mark.parametrize("takes_crc", [True, False])
def test_object_lock_gets_the_checksums_that_it_requires(
    cli, store, s3_proxy, make_safetensors, takes_crc
):
    def locked(request):
        if CHECKSUM in request.headers and not takes_crc:
            return error(501, "NotImplemented")
        if CHECKSUM in request.headers or "content-md5" in request.headers:
            return s3_proxy.relay(request)
        return error(400, "InvalidRequest")

    s3_proxy.on(r"PUT |POST .*\?delete", locked, times=ALWAYS)
    cli("import", make_safetensors(noise(2**21)), store, "sft@1")
    cli("verify", store)
    cli("export", store, "sft", f"{store}-out/m.safetensors")
    cli("rm", store, "sft@1")
    cli("gc", store)
    assert s3_proxy.seen("partNumber") and s3_proxy.seen(r"POST .*\?delete")


@pytest.mark.parametrize(
    "refusal",
    [
        error(409, "ObjectLockedByBucketPolicy"),
        error(403, "RetentionPolicyNotMet"),
        error(400, "InvalidRequest", "Object is WORM protected and cannot be overwritten"),
    ],
)
def test_a_lock_that_refuses_deletes_fails_only_gc(cli, store, add, steps, s3_proxy, refusal):
    batch = Reply(200, b"<DeleteResult>" + refusal.body + b"</DeleteResult>")
    s3_proxy.on("DELETE ", refusal, times=ALWAYS)
    s3_proxy.on(r"POST .*\?delete", batch, times=ALWAYS)
    add("sft@1")
    add("sft@2")
    cli("rm", store, "sft@1", status=None)
    assert steps() == [2]
    assert "once its retention ends" in cli.fails("gc", store)
    s3_proxy.rules.clear()
    cli("gc", store)
    assert cli.json("du", store)[-1]["dead_bytes"] == 0


def test_a_server_without_batches_has_keys_removed_one_by_one(cli, store, add, s3_proxy):
    add("sft@1")
    rule = s3_proxy.on(r"POST .*\?delete", error(400, "NotImplemented"), times=ALWAYS)
    cli("rm", store, "sft@1")
    cli("gc", store)
    assert rule.fired and cli.json("du", store)[-1]["dead_bytes"] == 0


def test_cleanup_goes_by_the_clock_of_the_server(cli, store, add, s3_proxy, s3_server):
    add("sft@1")
    client, prefix = s3_server.client(), store.split("/", 3)[3]
    probe = {"Bucket": s3_server.bucket, "Prefix": f"{prefix}/.chunkpoint-probe-"}
    client.put_object(Bucket=s3_server.bucket, Key=probe["Prefix"] + "left")
    cli("gc", store)
    assert client.list_objects_v2(**probe)["KeyCount"] == 1

    def dated(request):
        reply = s3_proxy.forward(request)
        reply.headers["date"] = date
        return reply

    s3_proxy.on(LIST, dated, times=ALWAYS)
    s3_proxy.on("uploads=", error(403, "AccessDenied"), times=ALWAYS)
    date = "Tue, 14 Nov 2021042023 22:13:20 GMT"  # no date, so the host's clock counts
    cli("gc", store)
    assert client.list_objects_v2(**probe)["KeyCount"] == 1
    date = formatdate(time.time() + 86400, usegmt=True)
    cli("gc", store)
    assert client.list_objects_v2(**probe)["KeyCount"] == 0
    cli("verify", store)


def test_a_key_that_a_batch_could_not_remove_is_an_error(cli, store, add, s3_proxy):
    add("sft@1")

    def refuse(code):
        entry = f"<Error><Key>some/pack</Key><Code>{code}</Code></Error>"
        return Reply(200, f"<DeleteResult>{entry}</DeleteResult>".encode())

    s3_proxy.on(r"POST .*\?delete", refuse("AccessDenied"), times=ALWAYS)
    cli("rm", store, "sft@1", status=None)
    refusal = cli.fails("gc", store)
    assert "some/pack" in refusal and "AccessDenied" in refusal
    s3_proxy.rules.clear()
    rule = s3_proxy.on(r"POST .*\?delete", refuse("InternalError"))
    cli("gc", store)
    assert rule.fired


@pytest.mark.parametrize(
    "redirect",
    [
        error(301, "PermanentRedirect", x_amz_bucket_region="eu-north-1"),
        Reply(307, headers={"x-amz-bucket-region": "eu-north-1", "location": "/elsewhere"}),
        Reply(
            400,
            b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-north-1</Region></Error>",
        ),
    ],
)
def test_a_bucket_is_followed_to_its_region_once(add, s3_proxy, redirect):
    def by_region(request):
        return s3_proxy.forward(request) if request.signed["region"] == "eu-north-1" else redirect

    s3_proxy.on("", by_region, times=ALWAYS)
    add("sft@1")
    regions = [request.signed["region"] for request in s3_proxy.requests]
    assert regions[0] == "us-east-1" and set(regions[1:]) == {"eu-north-1"}


@pytest.mark.parametrize(
    "redirect", [error(301, "PermanentRedirect"), error(400, "IllegalLocationConstraintException")]
)
def test_a_region_that_the_error_leaves_out_is_asked_for(add, s3_proxy, s3_server, redirect):
    def by_region(request):
        return s3_proxy.forward(request) if request.signed["region"] == "af-south-1" else redirect

    s3_proxy.on("HEAD ", Reply(400, headers={"x-amz-bucket-region": "af-south-1"}))
    s3_proxy.on("", by_region, times=ALWAYS)
    add("sft@1")
    assert [request.target for request in s3_proxy.seen("HEAD ")] == [f"/{s3_server.bucket}"]


def test_a_redirect_cannot_name_a_host_or_go_on_for_ever(cli, store, s3_proxy):
    s3_proxy.on("", error(301, "PermanentRedirect", x_amz_bucket_region="localhost/"))
    assert "AWS_REGION" in cli.fails("ls", store)
    assert len(s3_proxy.requests) == 1

    def onward(request):
        return error(301, "PermanentRedirect", x_amz_bucket_region=request.signed["region"] + "a")

    s3_proxy.on("", onward, times=ALWAYS)
    assert "AWS_REGION" in cli.fails("ls", store)
    assert len(s3_proxy.requests) == 3


def test_a_full_server_fails_the_save_and_nothing_else(
    cli, store, add, steps, s3_proxy, make_safetensors
):
    add("sft@1")
    s3_proxy.on("PUT .*" + DATA, error(507, "XMinioStorageFull"), times=ALWAYS)
    assert "StorageFull" in cli.fails("import", make_safetensors(seed=2), store, "sft@2")
    assert steps() == [1]


@pytest.fixture
def large_export(cli, store, make_safetensors, s3_server, tmp_path):
    """Exports in two parts. Gives the process, and whether the object is whole or else absent."""
    cli("import", make_safetensors(noise(17 * 2**20)), tmp_path / "local", "sft@1")
    cli("export", tmp_path / "local", "sft", tmp_path / "good.safetensors")
    where = {"Bucket": s3_server.bucket, "Prefix": store.split("/", 3)[3] + "/m.safetensors"}

    def export(status):
        done = cli("export", tmp_path / "local", "sft", f"{store}/m.safetensors", status=status)
        client = s3_server.client()
        assert "Uploads" not in client.list_multipart_uploads(**where)
        if not client.list_objects_v2(**where)["KeyCount"]:
            return done, False
        body = client.get_object(Bucket=where["Bucket"], Key=where["Prefix"])["Body"].read()
        assert body == (tmp_path / "good.safetensors").read_bytes()
        return done, True

    return export


def test_an_upload_survives_an_error_inside_a_200_and_a_lost_reply(large_export, s3_proxy):
    late_error = Reply(200, b" \n " + error(500, "InternalError").body)
    rules = [
        s3_proxy.on("partNumber=2", error(503, "SlowDown")),
        s3_proxy.on(r"POST .*\?uploadId", late_error),
        s3_proxy.on(r"POST .*\?uploadId", lambda request: s3_proxy.forward(request) and None),
    ]
    assert large_export(status=0)[1]
    assert all(rule.fired for rule in rules)
    assert len(s3_proxy.seen("partNumber=1")) == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (error(200, "InvalidPart"), "InvalidPart"),
        (error(403, "AccessDenied"), "being emptied"),
        (error(409, "ConditionalRequestConflict"), "another writer"),
    ],
)
def test_a_failed_upload_leaves_nothing(large_export, s3_proxy, fault, words):
    s3_proxy.on(r"POST .*\?uploadId", fault, times=ALWAYS)
    done, exists = large_export(status=1)
    assert words in done.stderr and not exists


def test_an_upload_that_meets_a_conflict_is_started_again(large_export, s3_proxy):
    s3_proxy.on(r"POST .*\?uploadId", error(409, "ConditionalRequestConflict"))
    assert large_export(status=0)[1]
    assert len(s3_proxy.seen(r"POST .*\?uploads")) == 2
