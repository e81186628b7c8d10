"""A Hub that refuses, throttles, cuts, stalls and lies."""

import json
import math
import socket
import time
from dataclasses import replace

import pytest
from model_files import values
from safetensors.numpy import save
from support.hub_server import refusal
from support.s3_proxy import Reply

ALWAYS = math.inf
TOKEN = "hf_sesame"
LARGE = save({"w": values(0, 5 << 20)})  # three parts of a download
SMALL = {"model.safetensors": save({"w": values(1)}), "config.json": b'{"layers": 2}'}


@pytest.fixture
def fetch(cli, store, hub):
    hub.publish("org/small", SMALL)
    return lambda source, *flags: cli("import", f"hf://{source}", store, "m@0", *flags)


@pytest.fixture
def refused(cli, store, hub_cache):
    def refused(source, *flags):
        line = cli.fails("import", f"hf://{source}", store, "m@0", *flags, timeout=60)
        assert not store.exists()
        assert TOKEN not in line and "secret" not in line
        return line

    return refused


@pytest.fixture
def large(hub):
    hub.publish("org/large", {"model.safetensors": LARGE})


@pytest.fixture
def blobs(hub_cache):
    return lambda: [path.read_bytes() for path in hub_cache.glob("*/blobs/*")]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("org/absent", ["hf://org/absent", "no such model repository", "HF_TOKEN"]),
        ("org/small@v9", ["no branch, tag or commit 'v9'"]),
        ("org/small/model.bin", ["hf://org/small has no file or folder model.bin"]),
        ("gpt2", ["hf://ORG/REPO"]),
        ("org/../small", ["hf://ORG/REPO"]),
        ("org/small@..%2F..%2Fx", ["a branch, tag or commit"]),
        ("org/small/../x", ["not a valid key"]),
    ],
)
def test_what_is_not_there_is_named(fetch, refused, hub_cache, source, words):
    line = refused(source)
    assert all(each in line for each in words), line
    assert not hub_cache.exists()


def test_an_unreachable_hub_is_reported_with_the_way_out(refused, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}/")
        line = refused("org/small")
    assert "cannot reach the Hub" in line and "HF_HUB_OFFLINE" in line


def test_a_gated_repository_says_where_to_ask(hub, fetch, refused, blobs, monkeypatch):
    hub.publish("org/gated", SMALL, token=TOKEN, gated=True)
    assert f"gated: ask for access at {hub.url}/org/gated, then set HF_TOKEN" in refused(
        "org/gated"
    )
    monkeypatch.setenv("HF_TOKEN", TOKEN + "2")
    assert "from the account whose token is in HF_TOKEN" in refused("org/gated", "--raw")
    assert not blobs()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    fetch("org/gated")
    assert sorted(blobs()) == sorted(SMALL.values())


@pytest.mark.parametrize("in_file", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, hub_cache, fetch, refused, monkeypatch, in_file):
    hub.publish("org/private", {**SMALL, "optimizer.pt": bytes(2 << 20)}, token=TOKEN)
    assert "private" in refused("org/private")
    if in_file:
        (hub_cache.parent / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    else:
        monkeypatch.setenv("HF_TOKEN", f" {TOKEN}\n")
    fetch("org/private")
    assert len(hub.cdn.requests) >= 2
    assert not any(TOKEN in str(request) for request in hub.cdn.requests)


def test_a_next_page_elsewhere_gets_no_token(hub, fetch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    link = {"Link": f'<{hub.cdn.url}/page>; rel="next"'}
    hub.on("/tree/", lambda request, usual: replace(usual, headers=link))
    hub.cdn.on("/page", Reply(200, b"[]"))
    fetch("org/small")
    assert "authorization" not in hub.cdn.seen("/page")[0].headers


def test_errors_never_show_the_token(hub, fetch, refused, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.on("", refusal(401, message="Invalid credentials in Authorization header"))
    assert "refused the token in HF_TOKEN" in refused("org/small")
    hub.on("", refusal(403, message=f"The token {TOKEN} may not read this."))
    assert "status 403" in refused("org/small")
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\nX-Other: header")
    assert "HF_TOKEN must hold one Hub token" in refused("org/small")


@pytest.mark.parametrize("fault", [Reply(429), Reply(500), Reply(503), lambda *_: None])
def test_passing_errors_are_retried(hub, large, fetch, blobs, fault):
    rules = [hub.on(kind, fault, times=2) for kind in ("/revision/", "/tree/", "/resolve/")]
    rules.append(hub.cdn.on("", fault, times=3, skip=1))
    fetch("org/large")
    assert [rule.fired for rule in rules] == [2, 2, 2, 3] and blobs() == [LARGE]


def test_a_failing_listing_is_an_error_and_never_an_empty_store(cli, hub, fetch):
    hub.on("/tree/", Reply(503), times=ALWAYS)
    line = cli.fails("ls", "hf://org/small", "--timeout", "4s")
    assert "/tree/" in line and "gave up" in line


def test_a_rate_limit_is_waited_out_unless_that_takes_too_long(hub, fetch, refused):
    def limited(seconds):
        return Reply(429, headers={"RateLimit": f'"api";r=0;t={seconds}'})

    hub.on("/revision/", limited(280))
    assert "try again in 280 s, or set HF_TOKEN" in refused("org/small", "--timeout", "1m")
    times = []
    for reply in (limited(1), None):
        hub.on("/revision/", lambda _, usual, r=reply: times.append(time.monotonic()) or r or usual)
    fetch("org/small")
    assert times[1] - times[0] >= 0.99


def test_a_file_is_resolved_once_and_again_when_its_link_expires(hub, large, fetch, blobs):
    def expire(request, usual):
        hub.cdn.signature += 1
        return usual

    hub.cdn.on("", expire)  # after the header
    fetch("org/large")
    assert len(hub.seen("/resolve/")) == 2 and blobs() == [LARGE]


def test_a_link_that_is_refused_when_fresh_is_an_error(hub, large, refused):
    hub.cdn.on("", Reply(403), times=ALWAYS)
    assert "status 403" in refused("org/large")


@pytest.mark.parametrize("stalls", [False, True])
def test_a_cut_or_stalled_body_goes_on_where_it_stopped(hub, large, fetch, blobs, stalls):
    hub.cdn.on("", lambda _, usual: replace(usual, cut_at=3 << 20, stalls=stalls), times=2, skip=1)
    fetch("org/large", "--timeout", "10s" if stalls else "1m")
    assert blobs() == [LARGE]
    starts = [int(r.headers["range"][6:].split("-")[0]) for r in hub.cdn.requests]
    assert any(start % (8 << 20) == 3 << 20 for start in starts)


def test_a_later_process_resumes_a_download(hub, large, fetch, refused, blobs):
    def fail_last_part(request, usual):
        if not request.headers["range"].endswith(f"-{len(LARGE) - 1}"):
            return usual
        return Reply(400)

    rule = hub.cdn.on("", fail_last_part, times=ALWAYS)
    assert "status 400" in refused("org/large")
    rule.times = hub.cdn.sent = 0
    fetch("org/large")
    assert blobs() == [LARGE] and hub.cdn.sent < len(LARGE) // 4


def test_a_server_that_ignores_ranges_is_asked_once_for_the_whole(hub, large, fetch, blobs):
    hub.cdn.on("", Reply(200, LARGE), times=ALWAYS)
    fetch("org/large")
    assert blobs() == [LARGE] and len(hub.cdn.requests) == 2


def flip_last_byte(request, usual):
    whole = usual.status == 206 and len(usual.body) != 128 << 10
    return replace(usual, body=usual.body[:-1] + b"\xa5") if whole else usual


def test_the_right_length_with_wrong_bytes_is_rejected_and_not_cached(
    hub, large, fetch, refused, blobs
):
    rule = hub.cdn.on("", flip_last_byte, times=ALWAYS)
    assert "model.safetensors: the download does not match its SHA-256" in refused("org/large")
    hub.on("config.json", flip_last_byte, times=ALWAYS)
    assert "does not match its Git checksum" in refused("org/small/config.json")
    assert not blobs()
    rule.times = rule.fired + 2  # the header, and one part of the first try
    fetch("org/large")
    assert blobs() == [LARGE]


def test_a_header_that_was_damaged_on_the_way_is_caught(hub, large, refused):
    hub.cdn.on("", lambda _, usual: replace(usual, body=usual.body.replace(b'"w"', b'"x"', 1)))
    assert "header was damaged on the way" in refused("org/large")


def test_a_page_in_place_of_the_answer_is_named(hub, large, refused, blobs):
    page = Reply(200, b"<html>Sign in to the network")
    hub.on("/revision/", page)
    assert "did not answer with JSON" in refused("org/large")
    hub.cdn.on("", page)
    assert f"has 28 bytes, but the repository lists {len(LARGE)}" in refused("org/large")
    assert not blobs()


@pytest.mark.parametrize(
    ("call", "change", "words"),
    [
        ("tree", {"path": "../../../escaped"}, "no path inside the repository"),
        ("tree", {"path": "/escaped"}, "no path inside the repository"),
        ("tree", {"oid": "../../../escaped"}, "no well-formed checksum"),
        ("tree", {"lfs": {"oid": "../../../escaped"}}, "no well-formed checksum"),
        ("tree", {"size": -1}, "no size"),
        ("revision", {"sha": "../../../escaped"}, "no commit id"),
    ],
)
def test_names_that_climb_out_are_refused(hub, hub_cache, refused, call, change, words):
    def lie(request, usual):
        said = json.loads(usual.body)
        (said[0] if call == "tree" else said).update(change)
        return Reply(200, json.dumps(said).encode())

    hub.publish("org/m", {"notes.txt": b"text"})
    hub.on(f"/{call}/", lie)
    assert words in refused("org/m")
    assert not list(hub_cache.parent.iterdir())


def test_a_listing_that_never_ends_is_refused_at_500000_files(hub, refused):
    def endless(request, usual):
        first = len(hub.seen("/tree/")) * 10_000
        files = [{"path": str(n)} for n in range(first, first + 10_000)]
        link = {"Link": f'<{hub.url}{request.target}>; rel="next"'}
        return Reply(200, json.dumps(files).encode(), link)

    hub.publish("org/m", SMALL)
    hub.on("/tree/", endless, times=ALWAYS)
    assert "files are past the limit of 500000" in refused("org/m")
    assert len(hub.seen("/tree/")) == 51


def test_a_cache_that_cannot_be_written_is_named(fetch, refused, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "file/cache"))
    assert "HF_HUB_CACHE" in refused("org/small")
