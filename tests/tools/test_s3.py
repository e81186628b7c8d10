"""Every command on a store in a real MinIO, and what a wrong address or wrong keys get."""

import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file
from support.s3_proxy import Proxy, Reply, StandIn

ODD_PREFIX = "/a b+c%20d/模型 é&<x>=~'*"


@pytest.fixture
def store(s3_store):
    return s3_store + ODD_PREFIX


def keys_in(s3_server, store):
    prefix = store.split("/", 3)[3] + "/"
    page = s3_server.client().list_objects_v2(Bucket=s3_server.bucket, Prefix=prefix)
    return [item["Key"] for item in page.get("Contents", [])]


def same_tensors(a, b):
    return {k: v.tobytes() for k, v in load_file(a).items()} == {
        k: v.tobytes() for k, v in load_file(b).items()
    }


def test_checkpoints_are_described_and_come_back(cli, store, add, make_safetensors, tmp_path):
    add("sft@1", loss=0.5)
    assert add("sft@2", loss=0.7)["reused_bytes"] >= 4 * 256 * 64
    cli("metric", store, "sft@2", "loss=0.25")
    cli("tag", store, "sft@1", "base")
    (tmp_path / "eval.txt").write_text("fine")
    cli("attach", store, "sft@2", tmp_path / "eval.txt")

    elsewhere = {"env": {"XDG_CACHE_HOME": str(tmp_path / "another machine")}}
    rows = cli.json("ls", store + "/", **elsewhere)
    assert [(row["step"], row["metrics"], row["tags"]) for row in rows] == [
        (1, {"loss": 0.5}, ["base"]),
        (2, {"loss": 0.25}, []),
    ]
    assert "eval.txt" in cli("show", store, "sft@2").stdout
    assert "head.weight" in cli("diff", store, "sft@1", "sft@2").stdout
    assert "sft" in cli("du", store).stdout
    assert cli.json("sql", store, "select max(step) as last from checkpoints") == [{"last": 2}]
    cli("report", store, "-o", tmp_path / "report.html")
    assert "sft" in (tmp_path / "report.html").read_text()
    cli("export", store, "sft@base", tmp_path / "out.safetensors", **elsewhere)
    assert same_tensors(tmp_path / "out.safetensors", make_safetensors(seed=1))


def test_removing_checkpoints_empties_the_bucket_of_their_data(cli, store, add, s3_server):
    for step in (1, 2, 3):
        add(f"sft@{step}")
    cli("rm", store, "sft@2")
    cli("policy", store, "sft", "--keep-last", 1)
    cli("prune", store)
    cli("gc", store)
    assert [row["step"] for row in cli.json("ls", store)] == [3]
    cli("verify", store)
    cli("rm", store, "sft@3")
    cli("gc", store)
    left = {key.split(ODD_PREFIX)[1].split("/")[1] for key in keys_in(s3_server, store)}
    assert left == {"chunkpoint.store", "log"}


def test_damage_is_found_and_repaired_from_a_synced_copy(cli, store, add, s3_server, tmp_path):
    made = add("sft@1")
    cli("sync", store, tmp_path / "copy")
    client, bucket = s3_server.client(), s3_server.bucket
    objects = {
        key: bytearray(client.get_object(Bucket=bucket, Key=key)["Body"].read())
        for key in keys_in(s3_server, store)
    }
    pack = max(objects, key=lambda key: len(objects[key]))
    objects[pack][len(objects[pack]) // 2] ^= 1
    client.put_object(Bucket=bucket, Key=pack, Body=bytes(objects[pack]))
    cli("verify", store, status=1)
    cli("repair", store, "--from", tmp_path / "copy")
    cli("verify", store)

    cli("sync", tmp_path / "copy", store + "2")
    assert [row["id"] for row in cli.json("ls", store + "2")] == [made["id"]]


def test_writers_that_race_all_commit(cli, store, make_safetensors):
    sources = [make_safetensors(seed=step) for step in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda step: cli("import", sources[step], store, f"sft@{step}"), range(4)))
    assert [row["step"] for row in cli.json("ls", store)] == [0, 1, 2, 3]
    cli("verify", store)


def test_signatures_are_those_of_botocore(cli, store, add, s3_proxy, monkeypatch):
    s3_proxy.keys["ASIAOTHER"] = ("s/e+c=ret", "to/k+en==")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ASIAOTHER")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s/e+c=ret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "to/k+en==")
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    add("sft@1")
    cli("rm", store, "sft@1")
    cli("gc", store)
    for kind in ["PUT ", "DELETE ", r"POST .*\?delete=", "start-after=", "uploads=", "GET [^?]*$"]:
        assert s3_proxy.seen(kind), kind
    for request in s3_proxy.requests:
        assert request.signed["region"] == "eu-west-3"
        assert request.signed["signature"] == request.botocore_signature("s/e+c=ret")
        assert b"s/e+c=ret" not in request.body and b"to/k+en" not in request.body


def test_the_bucket_may_be_part_of_the_host(cli, store, add, s3_server, tmp_path):
    add("sft@1")
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    with StandIn(None) as front, Proxy(s3_server) as proxy:
        front.answer = proxy.relay
        url = f"http://localhost:{front.port}"
        env = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_ENDPOINT_URL": url}
        assert len(cli.json("ls", store, env=env)) == 1
    hosts = {request.headers["host"] for request in front.requests}
    assert hosts == {f"{s3_server.bucket}.localhost:{front.port}"}


def test_a_public_store_is_read_without_credentials(cli, store, add, s3_server, make_safetensors):
    client, bucket = s3_server.client(), store.split("/")[3]
    client.create_bucket(Bucket=bucket)
    public, nobody = f"s3://{bucket}", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    cli("import", make_safetensors(), public, "sft@1")
    assert "no AWS credentials were found" in cli.fails("ls", public, env=nobody)

    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    allow = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [{**allow, "Resource": resources}]}
    client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    cli("verify", public, env=nobody)
    cli("verify", public, env={"AWS_SECRET_ACCESS_KEY": "stale", "AWS_NO_SIGN_REQUEST": "YES"})
    assert "no AWS credentials" in cli.fails("tag", public, "sft@1", "mine", env=nobody)


@pytest.fixture
def certificate(tmp_path):
    files = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-out", files[0], "-keyout", files[1]], check=True)
    return files


def test_tls_is_checked_against_the_ca_bundle(cli, store, add, s3_server, certificate, monkeypatch):
    cert, key = certificate
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with Proxy(s3_server, tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        refusal = cli.fails("ls", store)
        assert "certificate is not trusted" in refusal and "AWS_CA_BUNDLE" in refusal
        other_name = {"AWS_ENDPOINT_URL": f"https://localhost:{proxy.port}"}
        assert "not trusted" in cli.fails("ls", store, env={**other_name, "AWS_CA_BUNDLE": cert})
        assert "CA bundle" in cli.fails("ls", store, env={"AWS_CA_BUNDLE": key})
        assert "CA bundle" in cli.fails("ls", store, env={"AWS_CA_BUNDLE": f"{cert}.gone"})
        assert not proxy.requests

        config = cert.with_name("config")
        config.write_text(f"[default]\nca_bundle = {cert}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        add("sft@1")
        cli(
            "verify",
            store,
            env={"AWS_CA_BUNDLE": cert, "AWS_CONFIG_FILE": ""} | {"HOME": cert.parent},
        )


@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"),
    ],
)
def test_wrong_keys_are_named_and_not_shown(
    cli, store, s3_server, make_safetensors, variable, cause
):
    refusal = cli.fails("import", make_safetensors(), store, "sft@1", env={variable: "hunter2"})
    assert cause in refusal and "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in refusal
    assert "hunter2" not in refusal and s3_server.secret_key not in refusal
    assert "gave up" not in refusal and not keys_in(s3_server, store)


def test_a_missing_bucket_is_not_an_empty_store(cli, store, make_safetensors):
    assert "create the bucket" in cli.fails("ls", "s3://no-such-bucket/x")
    assert "NoSuchBucket" in cli.fails("import", make_safetensors(), "s3://no-such-bucket", "sft@1")
    assert "no Chunkpoint store" in cli.fails("ls", store)


def test_an_unreachable_endpoint_is_not_retried_for_minutes(cli, store):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        refusal = cli.fails("ls", store, env={"AWS_ENDPOINT_URL": url}, timeout=60)
    assert url in refusal and "check the endpoint" in refusal and "gave up" not in refusal


@pytest.mark.parametrize("status", [200, 404])
def test_a_web_server_is_not_taken_for_a_store(cli, store, status):
    with StandIn(lambda _: Reply(status, b"<html>Welcome</html>")) as site:
        assert "is an S3 server" in cli.fails("ls", store, env={"AWS_ENDPOINT_URL": site.url})
