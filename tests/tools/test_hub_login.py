"""The files that Chunkpoint shares with huggingface_hub: its paths and its login."""

import configparser
import json
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import pytest
from support.hub_server import refusal
from support.s3_proxy import Reply

FILES = {"notes.txt": b"some notes"}
RENEWAL = "POST /oauth/token"
GRANT = {"access_token": "fresh", "refresh_token": "second", "expires_in": 86400}


@pytest.fixture
def home(hub, hub_cache):
    hub.publish("org/public", FILES)
    hub.publish("org/private", FILES, token="fresh")
    return hub_cache.parent


def log_in(home, token, seconds_left):
    (home / "token").write_text(token)
    (home / "stored_tokens").write_text(
        f"[another]\nhf_token = kept\n\n[é me]\nexpires_at = {int(time.time()) + seconds_left}\n"
        f"hf_token = {token}\nnote = 100%\nrefresh_token = fi&rst\n\n[last]\nhf_token = too\n"
    )


def test_an_expired_login_is_renewed_once_and_saved(cli, hub, home, tmp_path):
    log_in(home, "stale", -5)
    hub.on(RENEWAL, Reply(503))
    hub.on(RENEWAL, Reply(200, json.dumps(GRANT).encode()))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: cli("import", "hf://org/private", tmp_path / n, "m@0"), "abcd"))
    _, request = hub.seen(RENEWAL)
    form = dict(parse_qsl(request.body.decode()))
    assert (form["grant_type"], form["refresh_token"]) == ("refresh_token", "fi&rst")

    stored = configparser.ConfigParser(interpolation=None)
    stored.read(home / "stored_tokens", encoding="utf-8")
    assert [stored[name]["hf_token"] for name in stored.sections()] == ["kept", "fresh", "too"]
    login = stored["é me"]
    assert (login["refresh_token"], login["note"]) == ("second", "100%")
    assert 80000 < int(login["expires_at"]) - time.time() <= 86400
    assert (home / "token").read_text() == "fresh"
    assert {(home / name).stat().st_mode & 0o777 for name in ("token", "stored_tokens")} == {0o600}


@pytest.mark.parametrize(("seconds_left", "renewals"), [(86400, 0), (1800, 1)])
def test_a_login_that_has_not_expired_is_used(cli, store, hub, home, seconds_left, renewals):
    log_in(home, "fresh", seconds_left)
    cli("import", "hf://org/private", store, "m@0")
    assert len(hub.seen(RENEWAL)) == renewals


@pytest.mark.parametrize("reply", [Reply(400, b'{"error": "invalid_grant"}'), Reply(200, b"{}")])
def test_a_login_that_cannot_be_renewed_still_reads_what_is_public(cli, store, hub, home, reply):
    log_in(home, "stale", -5)
    hub.on(RENEWAL, reply, times=math.inf)
    line = cli.fails("import", "hf://org/private", store, "m@0")
    assert "login has expired" in line and "hf auth login" in line
    cli("import", "hf://org/public", store, "m@0")
    assert not any("authorization" in request.headers for request in hub.requests)
    assert "fi&rst" in (home / "stored_tokens").read_text()


def test_a_token_that_the_hub_calls_expired_is_named(cli, store, hub, home):
    hub.on("", refusal(401, message="The token has expired"))
    line = cli.fails("import", "hf://org/private", store, "m@0", env={"HF_TOKEN": "stale"})
    assert "the token in HF_TOKEN has expired" in line


@pytest.mark.parametrize(
    ("variable", "path", "below"),
    [
        ("HF_HOME", "$BIG/hf", "hub"),
        ("HF_HOME", "~/${BIG_1}x$EMPTY/$NOT_SET/${open$", "hub"),
        ("HF_HUB_CACHE", "${BIG}/$BIG_1", ""),
        ("XDG_CACHE_HOME", "$BIG", "huggingface/hub"),
    ],
)
def test_variables_in_paths_are_expanded_as_by_python(
    cli, store, home, tmp_path, monkeypatch, variable, path, below
):
    (tmp_path / "secret").write_text("fresh")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_HOME")
    values = {"BIG": tmp_path, "HOME": tmp_path, "BIG_1": "b", "EMPTY": ""}
    env = {name: str(value) for name, value in values.items()}
    env |= {"HF_TOKEN_PATH": "$BIG/secret", variable: path}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    cli("import", "hf://org/private", store, "m@0", env=env)
    cache = os.path.join(os.path.expandvars(os.path.expanduser(path)), below)
    assert "models--org--private" in os.listdir(cache)
