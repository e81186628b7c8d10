"""A Hugging Face Hub on one loopback port and its CDN on another, for what the real ones will not
do on demand."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from support.s3_proxy import Reply, Rule, StandIn

LARGE_ENDINGS = (".safetensors", ".bin", ".pt", ".onnx")
API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)/(revision|tree)/([^/]+)/?(.*)")
RESOLVE = re.compile(r"/((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def refusal(status, code="", message="As the test asked."):
    return Reply(status, headers={"X-Error-Code": code, "X-Error-Message": message})


def ranged(request, data, headers=()):
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not asked:
        return Reply(200, data, dict(headers))
    first, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
    where = {"Content-Range": f"bytes {first}-{end - 1}/{len(data)}"}
    return Reply(206, data[first:end], {**dict(headers), **where})


def describe(path, data):
    item = {"type": "file", "path": path, "size": len(data)}
    item["oid"] = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    if path.endswith(LARGE_ENDINGS) or len(data) > 1 << 20:
        checksum = hashlib.sha256(data).hexdigest()
        item["lfs"] = {"oid": checksum, "size": len(data), "pointerSize": 130}
    return item


@dataclass
class Repository:
    refs: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)  # each maps paths to bytes and their description
    token: str | None = None  # that opens it
    gated: bool = False  # anyone may list it


class Scripted(StandIn):
    def __init__(self):
        self.rules = []
        self.lock = threading.Lock()
        self.sent = 0
        super().__init__(self.count_and_answer)

    def on(self, pattern, action, times=1, skip=0):
        """Answers requests whose "METHOD target" matches with a `Reply`, or with what
        `action(request, usual_reply)` gives."""
        self.rules.append(Rule(pattern, action, times, skip))
        return self.rules[-1]

    def seen(self, pattern=""):
        return [r for r in self.requests if re.search(pattern, f"{r.method} {r.target}")]

    def choose_action(self, request):
        with self.lock:
            for rule in self.rules:
                matches = re.search(rule.pattern, f"{request.method} {request.target}")
                if matches and rule.skip:
                    rule.skip -= 1
                elif matches and rule.fired < rule.times:
                    rule.fired += 1
                    return rule.action
        return lambda request, usual: usual

    def count_and_answer(self, request):
        action = self.choose_action(request)
        reply = action if isinstance(action, Reply) else action(request, self.usual(request))
        with self.lock:
            self.sent += len(reply.body[: reply.cut_at]) if reply else 0
        return reply

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""


class Cdn(Scripted):
    def __init__(self):
        self.blobs = {}
        self.signature = 1  # raising it expires every URL
        super().__init__()

    def link(self, checksum):
        return f"{self.url}/{checksum}?Signature=secret{self.signature}"

    def usual(self, request):
        checksum = urlsplit(request.target).path[1:]
        if self.url + request.target != self.link(checksum):
            return Reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        return ranged(request, self.blobs[checksum])


class Hub(Scripted):
    def __init__(self):
        self.cdn = Cdn()
        self.repositories = {}
        self.page_size = 1000
        super().__init__()

    def publish(self, name, files, ref="main", **access):
        """Commits a folder, or a dict of paths and bytes. Returns the commit's id."""
        if not isinstance(files, dict):
            found = [path for path in files.rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        repository = self.repositories.setdefault(name, Repository(**access))
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit] = {p: (data, describe(p, data)) for p, data in files.items()}
        repository.refs[ref] = commit
        return commit

    def usual(self, request):
        path = urlsplit(request.target).path
        if api := API.fullmatch(path):
            name = api[2] if api[1] == "model" else f"datasets/{api[2]}"
            call, revision, rest = api.groups()[2:]
        elif file := RESOLVE.fullmatch(path):
            call, (name, revision, rest) = "resolve", file.groups()
        else:
            return Reply(404)
        repository = self.repositories.get(name)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        allowed = repository and repository.token in (None, token)
        if not allowed and not (repository and repository.gated):
            return refusal(404, "RepoNotFound") if token else refusal(401)
        commit = repository.refs.get(unquote(revision), revision)
        if commit not in repository.commits:
            return refusal(404, "RevisionNotFound")
        if call == "revision":
            return Reply(200, json.dumps({"id": name, "sha": commit}).encode())
        if call == "tree":
            return self.tree(request, repository.commits[commit], unquote(rest), allowed)
        if not allowed:
            return refusal(403 if token else 401, "GatedRepo")
        return self.resolve(request, commit, repository.commits[commit].get(unquote(rest)))

    def tree(self, request, files, folder, allowed):
        inside = [path for path in sorted(files) if not folder or path.startswith(f"{folder}/")]
        if not inside:
            return refusal(404, "EntryNotFound")
        start = int(request.query.get("cursor", 0))
        items = [dict(files[path][1]) for path in inside[start : start + self.page_size]]
        for item in items:
            if "lfs" in item and not allowed:
                item["lfs"] = {**item["lfs"], "oid": "*" * 64}
        headers = {}
        if start + self.page_size < len(inside):
            page = f"{urlsplit(request.target).path}?recursive=true&cursor={start + self.page_size}"
            headers["Link"] = f'<{self.url}{page}>; rel="next"'
        return Reply(200, json.dumps(items).encode(), headers)

    def resolve(self, request, commit, found):
        if found is None:
            return refusal(404, "EntryNotFound")
        data, item = found
        headers = {"X-Repo-Commit": commit}
        if "lfs" in item:
            checksum = item["lfs"]["oid"]
            self.cdn.blobs[checksum] = data
            headers |= {"X-Linked-Etag": f'"{checksum}"', "X-Linked-Size": len(data)}
            return Reply(302, headers={**headers, "Location": self.cdn.link(checksum)})
        headers["ETag"] = f'"{item["oid"]}"'
        if "etag" not in request.query:  # small files take a relative redirect
            target = f"{urlsplit(request.target).path}?etag={quote(headers['ETag'])}"
            return Reply(307, headers={**headers, "Location": target})
        return ranged(request, data, headers)
