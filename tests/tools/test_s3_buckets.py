"""Buckets with versions, locks and encryption, on a real server."""

import base64
import math
import os
import subprocess
import uuid
import warnings
from dataclasses import replace
from pathlib import Path

import chunkpoint
import numpy as np
import pytest
from support.s3_proxy import error

ALWAYS = math.inf
KEY = "team-key"
EXPIRY = {"Status": "Enabled", "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}


@pytest.fixture(scope="module")
def s3_server(s3_server):
    """A server of its own, which has a key to encrypt with."""
    hold = "echo $CHUNKPOINT_TEST_S3_ENDPOINT $CHUNKPOINT_TEST_S3_SECRET_KEY; exec cat"
    with subprocess.Popen(
        ["bash", Path(__file__).parents[2] / "tools/with-minio", "sh", "-c", hold],
        env={**os.environ, "MINIO_KMS_SECRET_KEY": f"{KEY}:{base64.b64encode(bytes(32)).decode()}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as holder:
        endpoint, secret_key = holder.stdout.readline().split()
        yield replace(s3_server, endpoint=endpoint, secret_key=secret_key)


@pytest.fixture(scope="module")
def client(s3_server):
    return s3_server.client()


@pytest.fixture
def make_bucket(client, s3_store):
    def make(versioning=None, **options):
        name = uuid.uuid4().hex
        client.create_bucket(Bucket=name, **options)
        if versioning:
            client.put_bucket_versioning(
                Bucket=name, VersioningConfiguration={"Status": versioning}
            )
        return name

    return make


def train(address, steps=1, **options):
    """Gives what the job was told."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with chunkpoint.open(address, keep_last=1, **options) as run:
            for step in range(steps):
                noise = np.random.default_rng(step).integers(0, 256, 3 << 19, dtype=np.uint8)
                run.save(step, {"w": noise}, blocking=True)
    return [str(warning.message) for warning in told]


def test_du_counts_the_old_versions_and_nothing_deletes_them(cli, client, make_bucket, s3_proxy):
    bucket = make_bucket(ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    client.put_object_lock_configuration(
        Bucket=bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    store = f"s3://{bucket}/a b"
    train(store, steps=3)
    cli("gc", store)
    cli("export", store, "default", f"s3://{bucket}/out/")
    versions = client.list_object_versions(Bucket=bucket, Prefix="a b/")["Versions"]
    old = sum(version["Size"] for version in versions if not version["IsLatest"])
    for _ in range(2):
        client.put_object(Bucket=bucket, Key="a b/not ours", Body=b"12345")

    s3_proxy.on("versions=", lambda r: s3_proxy.forward(r, query={"max-keys": 2}), times=ALWAYS)
    run, whole = cli.json("du", store)
    assert whole["old_version_bytes"] == old > 3 << 20 and run["old_version_bytes"] is None
    assert whole["disk_bytes"] == sum(version["Size"] for version in versions)
    assert s3_proxy.seen("version-id-marker") and "Old versions: 3.15 MB" in cli("du", store).stdout
    assert not any("versionId" in r.query or b"<VersionId>" in r.body for r in s3_proxy.requests)

    s3_proxy.on("versioning=", error(403, "AccessDenied"), times=ALWAYS)
    assert cli.json("du", store)[-1] == whole


def test_removing_a_run_from_a_versioned_bucket_says_that_nothing_is_freed(cli, make_bucket):
    train(store := f"s3://{make_bucket('Enabled')}/c")
    assert "frees no space" in cli("rm", store, "--run", "default").stderr


def test_old_versions_count_after_versioning_is_suspended(cli, client, make_bucket):
    bucket = make_bucket("Enabled")
    train(f"s3://{bucket}", steps=2)
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Suspended"})
    assert cli.json("du", f"s3://{bucket}")[-1]["old_version_bytes"] > 1 << 20
    assert train(f"s3://{bucket}", steps=0) == []


@pytest.mark.parametrize(
    ("rule", "is_told"),
    [
        (None, True),
        ({**EXPIRY, "Filter": {}}, False),
        ({**EXPIRY, "Filter": {"Prefix": "runs/"}}, False),
        ({**EXPIRY, "Prefix": "logs/"}, True),
        ({**EXPIRY, "Filter": {"Prefix": "runs/ab"}}, True),
        ({**EXPIRY, "Filter": {"Tag": {"Key": "a", "Value": "b"}}}, True),
        ({**EXPIRY, "Filter": {}, "Status": "Disabled"}, True),
    ],
)
def test_a_job_is_told_of_the_rule_once_unless_it_is_there(client, make_bucket, rule, is_told):
    bucket = make_bucket("Enabled")
    if rule:
        rules = {"Rules": [rule]}
        client.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration=rules)
    told = train(f"s3://{bucket}/runs/a", steps=2)
    assert len(told) == is_told
    assert all("NoncurrentVersionExpiration" in line and '"runs/a/"' in line for line in told)


def test_a_job_is_told_about_its_mirror(make_bucket, tmp_path):
    bucket = make_bucket("Enabled")
    (line,) = train(tmp_path / "store", mirror=f"s3://{bucket}/m")
    assert f"the bucket {bucket} keeps old versions" in line


@pytest.mark.parametrize("versioning", [None, "Enabled"])
def test_no_permission_to_ask_about_versions_is_no_failure(cli, make_bucket, s3_proxy, versioning):
    s3_proxy.on("versioning=|versions=|lifecycle=", error(403, "AccessDenied"), times=ALWAYS)
    store = f"s3://{make_bucket(versioning)}/c"
    assert len(train(store)) == len(train(store, steps=0)) == bool(versioning)
    assert cli.json("du", store)[-1]["old_version_bytes"] == (None if versioning else 0)
    assert ("s3:ListBucketVersions" in cli("du", store).stderr) == bool(versioning)


def test_a_job_hears_at_once_that_a_store_cannot_be_written(s3_store, s3_proxy):
    assert train(s3_store) == []
    s3_proxy.on("PUT ", lambda r: s3_proxy.forward(r, without="if-none-match"), times=ALWAYS)
    (line,) = train(s3_store, steps=0)
    assert "ignores conditional writes" in line


def test_settings_reach_every_object_of_a_store_its_mirror_and_an_export(
    cli, client, make_bucket, s3_proxy, monkeypatch, tmp_path
):
    first, second = make_bucket(), make_bucket()
    (tmp_path / "config").write_text(
        "[default]\ns3 =\n  request_payer = requester\n"
        f"[bucket {second}]\nserver_side_encryption = AES256\nstorage_class = STANDARD\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_STORAGE_CLASS", "REDUCED_REDUNDANCY")
    assert train(f"s3://{first}/c", steps=2, mirror=f"s3://{second}/c") == []
    for bucket in (first, second):
        cli("verify", f"s3://{bucket}/c")
        cli("export", f"s3://{bucket}/c", "default", f"s3://{bucket}/out/")

    def kinds(bucket):
        keys = [item["Key"] for item in client.list_objects_v2(Bucket=bucket)["Contents"]]
        heads = [client.head_object(Bucket=bucket, Key=key) for key in keys]
        names = ("ServerSideEncryption", "SSEKMSKeyId", "StorageClass")
        return {tuple(map(head.get, names)) for head in heads}

    assert kinds(first) == {("aws:kms", f"arn:aws:kms:{KEY}", "REDUCED_REDUNDANCY")}
    assert kinds(second) == {("AES256", None, None)}
    assert s3_proxy.seen("partNumber")
    for request in s3_proxy.requests:
        creates = {"PUT": not request.query, "POST": "uploads" in request.query}.get(request.method)
        assert request.headers["x-amz-request-payer"] == "requester"
        assert ("x-amz-server-side-encryption" in request.headers) == bool(creates)
        assert ("x-amz-storage-class" in request.headers) == bool(creates)


@pytest.mark.parametrize(
    "config",
    [
        "[bucket NAME]\ns3 =\n  server_side_encryption = AES256",
        "[Bucket s3://NAME]\nserver_side_encryption = AES256",
        "[default]\nserver_side_encryption = AES256",
        "[DEFAULT]\ns3 =\n  server_side_encryption = AES256",
        "[DEFAULT]\ns3 =\n  server_side_encryption = AES256\n[default]\ns3 =\n  request_payer = 1",
    ],
)
def test_encryption_counts_wherever_it_stands(client, make_bucket, monkeypatch, tmp_path, config):
    (tmp_path / "config").write_text(config.replace("NAME", bucket := make_bucket()))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    train(f"s3://{bucket}/c")
    head = client.head_object(Bucket=bucket, Key="c/chunkpoint.store")
    assert head["ServerSideEncryption"] == "AES256"


def test_a_misspelt_name_in_a_buckets_section_is_refused(cli, tmp_path, s3_store):
    (tmp_path / "config").write_text("[bucket team]\nserver_side_encrytion = AES256")
    env = {"AWS_CONFIG_FILE": str(tmp_path / "config")}
    assert "'server_side_encrytion', which is not" in cli.fails("ls", "s3://team/c", env=env)


def test_an_overwrite_that_the_server_refuses_leaves_a_small_export(
    cli, client, make_bucket, store
):
    with chunkpoint.open(store) as run:
        run.save(1, {"w": np.ones(4)})
    export = ("export", store, "default", f"s3://{(bucket := make_bucket())}/out/", "--overwrite")
    cli(*export)
    cli.fails(*export, env={"AWS_SSE_KMS_KEY_ID": "no-such-key"})
    for _ in range(2):
        listed = client.list_objects_v2(Bucket=bucket)["Contents"]
        assert [each["Key"] for each in listed] == ["out/model.safetensors"]
        cli(*export)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"AWS_STORAGE_CLASS": "GLACIER"}, "until they are restored"),
        ({"AWS_STORAGE_CLASS": "deep_archive"}, "until they are restored"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "yes"}, "not AES256"),
        ({"AWS_SERVER_SIDE_ENCRYPTION": "AES256", "AWS_SSE_KMS_KEY_ID": "k"}, "needs"),
        ({"AWS_SSE_KMS_KEY_ID": "k\nx: y"}, "one word"),
        ({"AWS_REQUEST_PAYER": "me"}, "not requester"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_request(cli, s3_store, s3_proxy, env, words):
    assert words in cli.fails("ls", s3_store, env=env)
    assert not s3_proxy.requests
