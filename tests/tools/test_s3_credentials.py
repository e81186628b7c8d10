"""Where credentials come from. STS, container agents and instance metadata are stand-ins."""

import json
import shlex
import sys
import threading
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import parse_qsl

import pytest
from support.s3_proxy import Reply, StandIn, error

ROLE = "arn:aws:iam::123456789012:role/trainer"


@pytest.fixture
def store(s3_store):
    return s3_store


@pytest.fixture
def proxy(add, s3_proxy, monkeypatch):
    """In front of a store with one checkpoint. The environment is left with no credentials."""
    add("sft@1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3_proxy.keys.clear()
    s3_proxy.requests.clear()
    return s3_proxy


@pytest.fixture
def issue(proxy):
    """Makes temporary credentials that the proxy accepts: KEY1, then KEY2 and so on."""

    def issue(seconds=3600, token_name="Token"):
        key = f"KEY{len(proxy.keys) + 1}"
        secret, token = proxy.keys[key] = f"secret/{key}", f"token+{key}=" + "x" * 2000
        expiry = datetime.now(timezone(timedelta(hours=-7))) + timedelta(seconds=seconds)
        keys = {"AccessKeyId": key, "SecretAccessKey": secret, token_name: token}
        return {**keys, "Expiration": expiry.isoformat()}

    return issue


@pytest.fixture
def keys_used(cli, store, proxy):
    """Lists the store, and gives the key IDs that signed, in the order of their first use."""

    def keys_used(**env):
        proxy.requests.clear()
        assert len(cli.json("ls", store, env=env)) == 1
        return list(dict.fromkeys(request.signed["key"] for request in proxy.requests))

    return keys_used


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return (tmp_path / "config").write_text


def as_json(value):
    return Reply(200, json.dumps(value).encode())


def as_sts(keys):
    fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
    result = f"<AssumeRoleResult><Credentials>{fields}</Credentials></AssumeRoleResult>"
    return Reply(200, f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())


def as_profile(keys, name="default"):
    return (
        f"[{name}]\naws_access_key_id = {keys['AccessKeyId']}\n"
        f"aws_secret_access_key={keys['SecretAccessKey']}\naws_session_token = {keys['Token']}\n"
    )


def test_files_in_the_home_folder_are_read_as_windows_saves_them(issue, keys_used, proxy, tmp_path):
    (tmp_path / ".aws").mkdir()
    files = {
        "credentials": "# mine\n" + as_profile(issue()) + "\n" + as_profile(issue(), "my team"),
        "config": '[profile "my team"] ; shared\nregion = eu-west-1 # Dublin\nservices = lab\n'
        f"[services lab]\ns3 =\n  endpoint_url = {proxy.url}/\n"
        f"[default]\nendpoint_url = {proxy.url}",
    }
    for name, text in files.items():
        (tmp_path / ".aws" / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    env = {"HOME": tmp_path, "AWS_CONFIG_FILE": "", "AWS_SHARED_CREDENTIALS_FILE": ""}
    assert keys_used(**env) == ["KEY1"]
    assert keys_used(**env, AWS_PROFILE="my team") == ["KEY2"]
    assert proxy.requests[0].signed["region"] == "eu-west-1"

    proxy.keys["DIRECT"] = ("pasted", None)
    direct = {"AWS_ACCESS_KEY_ID": "DIRECT\n", "AWS_SECRET_ACCESS_KEY": "pasted\r\n"}
    assert keys_used(**env, **direct, AWS_PROFILE="my team") == ["DIRECT"]


def test_an_expired_token_is_replaced_from_its_file(issue, keys_used, proxy, config):
    config(as_profile(issue()))

    def rotate(request):
        proxy.keys["KEY1"] = (proxy.keys["KEY1"][0], "another")
        config(as_profile(issue()))
        return proxy.forward(request)

    proxy.on("", rotate)
    assert keys_used() == ["KEY1", "KEY2"]


def test_an_expired_token_with_no_successor_is_named_but_not_shown(
    cli, store, issue, proxy, config
):
    config(as_profile(keys := issue()))
    proxy.on("", error(400, "ExpiredToken", f"{keys['Token']} has expired"), times=9)
    refusal = cli.fails("ls", store)
    assert "ExpiredToken" in refusal and "renew" in refusal and "token+" not in refusal
    assert len(proxy.requests) == 1


def test_a_credential_process_runs_without_a_shell(issue, keys_used, config, tmp_path):
    script, seen = tmp_path / "get keys.py", tmp_path / "seen"
    keys = {"Version": 1, **issue(token_name="SessionToken")}
    script.write_text(
        f"import sys\nprint(sys.argv[1:], file=open({str(seen)!r}, 'a'))\n"
        f"print({json.dumps(keys, indent=1)!r})"
    )
    words = r"""'$HOME' "a \"b\" \c" ; x\ y #z '' `id`"""
    config(f'[default]\ncredential_process = {sys.executable} "{script}" {words}\n')
    assert keys_used() == ["KEY1"]
    assert seen.read_text() == f"{shlex.split(words)}\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("/no/such/program", "cannot run /no/such/program"),
        ("sh -c 'echo hunter2; echo hunter2 >&2; exit 3'", "status 3"),
        ("""echo '{"SecretAccessKey": hunter2'""", "not a JSON object"),
        ("""echo '{"AccessKeyId": "a", "SecretAccessKey": "hunter2"}'""", "Version"),
        ("""echo '{"Version": 1, "SecretAccessKey": "hunter2"}'""", "access key ID is missing"),
        ("yes hunter2", "printed more than"),
        ("sleep 100", "within 3 s"),
        ("echo 'hunter2", "never closed"),
    ],
)
def test_a_failed_credential_process_is_named_but_not_quoted(cli, config, command, words):
    config(f"[default]\ncredential_process = {command}\n")
    with StandIn(lambda _: Reply(500)) as server:
        refusal = cli.fails(
            "ls", "s3://bucket", "--timeout=3s", env={"AWS_ENDPOINT_URL": server.url}
        )
    assert "credential_process" in refusal and words in refusal and "hunter2" not in refusal
    assert not server.requests


def test_a_web_identity_is_read_again_for_each_renewal(issue, keys_used, proxy, tmp_path):
    token = tmp_path / "token"
    token.write_text("first.jwt+/=\n")

    def expire(_):
        token.write_text("second")
        return error(400, "ExpiredToken")

    proxy.on("", expire, skip=1)
    with StandIn(lambda _: as_sts(issue(token_name="SessionToken"))) as sts:
        env = {"AWS_WEB_IDENTITY_TOKEN_FILE": token, "AWS_ROLE_ARN": ROLE}
        assert keys_used(**env, AWS_ENDPOINT_URL_STS=sts.url) == ["KEY1", "KEY2"]
    forms = [dict(parse_qsl(request.body.decode())) for request in sts.requests]
    assert [form["WebIdentityToken"] for form in forms] == ["first.jwt+/=", "second"]
    assert (forms[0]["Action"], forms[0]["RoleArn"]) == ("AssumeRoleWithWebIdentity", ROLE)
    assert not sts.requests[0].signed


def test_a_refused_web_identity_is_not_shown(cli, store, proxy, tmp_path):
    (tmp_path / "token").write_text("hunter2")
    body = b"<ErrorResponse>%s</ErrorResponse>" % error(0, "InvalidIdentityToken", "hunter2?").body
    with StandIn(lambda _: Reply(400, body)) as sts:
        env = {"AWS_ROLE_ARN": ROLE, "AWS_ENDPOINT_URL_STS": sts.url}
        refusal = cli.fails(
            "ls", store, env={**env, "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token"}
        )
        missing = cli.fails(
            "ls", store, env={**env, "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "gone"}
        )
    assert ROLE in refusal and "InvalidIdentityToken" in refusal and "hunter2" not in refusal
    assert "cannot read" in missing and "gone" in missing
    assert not proxy.requests


def test_a_role_is_assumed_from_a_real_server(cli, store, add, s3_server, config, monkeypatch):
    add("sft@1")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    config(
        f"[profile base]\naws_access_key_id = {s3_server.access_key}\n"
        f"aws_secret_access_key = {s3_server.secret_key}\n"
        f"[default]\nrole_arn = {ROLE}\nsource_profile = base\nduration_seconds = 900\n"
    )
    add("sft@2")
    assert len(cli.json("ls", store)) == 2


def test_roles_chain(issue, keys_used, proxy, config):
    config(
        as_profile(issue(), "profile base")
        + f"[profile middle]\nrole_arn = {ROLE}1\nsource_profile = base\n"
        + f"[default]\nrole_arn = {ROLE}2\nsource_profile = middle\nexternal_id = a&b\n"
    )
    with StandIn(lambda r: proxy.refusal(r) or as_sts(issue(token_name="SessionToken"))) as sts:
        assert keys_used(AWS_ENDPOINT_URL_STS=sts.url) == ["KEY3"]
    assert [request.signed["key"] for request in sts.requests] == ["KEY1", "KEY2"]
    last = dict(parse_qsl(sts.requests[1].body.decode()))
    assert (last["RoleArn"], last["ExternalId"]) == (f"{ROLE}2", "a&b")


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ("sso_session = work", "single sign-on"),
        (f"role_arn = {ROLE}\nsource_profile = x\nmfa_serial = phone", "MFA"),
        (f"role_arn = {ROLE}\nsource_profile = default", "circle"),
        (f"role_arn = {ROLE}\nsource_profile = gone", "'gone' has no credentials"),
        (f"role_arn = {ROLE}", "no source_profile"),
        ("aws_access_key_id = half", "secret access key is missing"),
    ],
)
def test_a_profile_that_cannot_be_used_is_refused_with_the_reason(cli, config, profile, words):
    config(f"[default]\n{profile}\n")
    with StandIn(lambda _: Reply(500)) as server:
        assert words in cli.fails("ls", "s3://bucket", env={"AWS_ENDPOINT_URL": server.url})
    assert not server.requests


def test_container_credentials_are_renewed_before_they_expire(issue, keys_used, proxy, tmp_path):
    (tmp_path / "token").write_text("Bearer pod\n")
    proxy.on("", lambda request: time.sleep(4) or proxy.forward(request))
    with StandIn(lambda _: as_json(issue(3600 if proxy.keys else 8))) as agent:
        assert keys_used(
            AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{agent.url}/v1/keys?id=1",
            AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=tmp_path / "token",
        ) == ["KEY1", "KEY2"]
    asked = [(request.target, request.headers["authorization"]) for request in agent.requests]
    assert asked == [("/v1/keys?id=1", "Bearer pod")] * 2


def test_keys_that_are_still_good_outlast_a_failed_renewal(issue, keys_used, proxy):
    proxy.on("", lambda request: time.sleep(6) or proxy.forward(request))
    with StandIn(lambda _: Reply(500) if proxy.keys else as_json(issue(12))) as agent:
        assert keys_used(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url) == ["KEY1"]
    assert len(agent.requests) >= 2


def test_a_container_token_goes_over_plain_http_only_to_known_hosts(cli, store, proxy):
    with StandIn(lambda _: Reply(500)) as agent:
        url = f"http://stranger.localhost:{agent.port}/"
        env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url, "AWS_CONTAINER_AUTHORIZATION_TOKEN": "t"}
        assert "needs https" in cli.fails("ls", store, env=env)
    assert not agent.requests


def test_instance_credentials_need_a_session_and_can_be_turned_off(
    cli, store, issue, keys_used, proxy
):
    roles = "/latest/meta-data/iam/security-credentials/"

    def answer(request):
        if (request.method, request.target) == ("PUT", "/latest/api/token"):
            return (
                Reply(200, b"session")
                if request.headers["x-aws-ec2-metadata-token-ttl-seconds"]
                else None
            )
        if request.headers.get("x-aws-ec2-metadata-token") != "session":
            return Reply(401)
        if request.target == roles + "trainer":
            return as_json(issue())
        return Reply(200, b"trainer\n") if request.target == roles else Reply(404)

    with StandIn(answer) as metadata:
        env = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url}
        assert "no AWS credentials" in cli.fails("ls", store, env=env)
        assert not metadata.requests

        env |= {"AWS_EC2_METADATA_DISABLED": "false", "AWS_METADATA_SERVICE_TIMEOUT": "20"}
        proxy.on("", error(400, "ExpiredToken"), skip=1)
        assert keys_used(**env) == ["KEY1", "KEY2"]
        metadata.answer = lambda _: None
        assert "no AWS credentials" in cli.fails("ls", store, env=env)


@pytest.mark.parametrize("token", [403, 405, "silence"])
def test_an_instance_that_gives_no_session_is_asked_without_one(
    cli, store, issue, keys_used, token
):
    over = threading.Event()

    def answer(request):
        if request.method == "PUT" and token == "silence":
            over.wait()
            return None
        if request.method == "PUT":
            return Reply(token)
        return as_json(issue()) if request.target.endswith("/trainer") else Reply(200, b"trainer")

    with StandIn(answer) as metadata:
        env = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.url,
            "AWS_EC2_METADATA_DISABLED": "false",
            "AWS_METADATA_SERVICE_TIMEOUT": "3" if token == "silence" else "20",
        }
        try:
            assert keys_used(**env) == ["KEY1"]
        finally:
            over.set()
        metadata.requests.clear()
        env["AWS_EC2_METADATA_V1_DISABLED"] = "true"
        assert "no AWS credentials" in cli.fails("ls", store, env=env)
        assert {request.method for request in metadata.requests} == {"PUT"}
