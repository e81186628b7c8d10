"""Loopback servers for what a real S3 server will not do on demand.

`Proxy` stands in front of MinIO. It has botocore check the signature of every request, then signs
it again with MinIO's keys, so a test may use keys of its own and change a request on its way."""

import hashlib
import http.client
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.utils import percent_encode

AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key>[^/]+)/\d{8}/(?P<region>[^/]+)/(?P<service>\w+)"
    r"/aws4_request, SignedHeaders=(?P<names>\S+), Signature=(?P<signature>\w+)"
)


@dataclass
class Request:
    method: str
    target: str
    headers: dict  # with lower-case names
    body: bytes

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def signed(self):
        return AUTHORIZATION.fullmatch(self.headers.get("authorization", ""))

    def botocore_signature(self, secret):
        """Worked out from the decoded path and query, so that their encoding is checked too."""
        path = percent_encode(unquote(urlsplit(self.target).path), safe="/~")
        headers = {name: self.headers[name] for name in self.signed["names"].split(";")}
        if "x-amz-checksum-crc32c" not in headers:
            headers["x-amz-content-sha256"] = hashlib.sha256(self.body).hexdigest()
        request = AWSRequest(self.method, f"http://host{path}", headers, params=self.query)
        request.context["timestamp"] = self.headers["x-amz-date"]
        keys = Credentials(self.signed["key"], secret)
        auth = S3SigV4Auth(keys, self.signed["service"], self.signed["region"])
        return auth.signature(
            auth.string_to_sign(request, auth.canonical_request(request)), request
        )


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # the body stops here, and the connection is closed
    stalls: bool = False  # or rather, it stays open


def error(status, code, message="As the test asked.", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
    return Reply(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(request)
        reply = self.server.answer(request)
        self.close_connection = reply is None or reply.cut_at is not None
        if reply is None:
            return
        self.send_response_only(reply.status)
        for name, value in {**reply.headers, "content-length": len(reply.body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply.body[: reply.cut_at])
        if reply.stalls:
            self.rfile.read(1)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond


class StandIn(ThreadingHTTPServer):
    """Answers each request with `answer(request)`: a `Reply`, or None to hang up."""

    request_queue_size = 64

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.requests = []
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@dataclass
class Rule:
    pattern: str
    action: object
    times: float
    skip: int
    fired: int = 0


class Proxy(StandIn):
    def __init__(self, minio, tls=None):
        self.minio = minio
        self.keys = {minio.access_key: (minio.secret_key, None)}  # secret and token, by key ID
        self.rules = []
        self.lock = threading.Lock()
        super().__init__(self.check_and_answer, tls)

    def on(self, pattern, action, times=1, skip=0):
        """Answers requests whose "METHOD target" matches with a `Reply`, or `action(request)`."""
        self.rules.append(Rule(pattern, action, times, skip))
        return self.rules[-1]

    def seen(self, pattern):
        return [r for r in self.requests if re.search(pattern, f"{r.method} {r.target}")]

    def refusal(self, request):
        if not request.signed:
            return error(403, "AccessDenied")
        if request.signed["key"] not in self.keys:
            return error(403, "InvalidAccessKeyId")
        secret, token = self.keys[request.signed["key"]]
        must_sign = {name for name in request.headers if name.startswith("x-amz-")} | {"host"}
        if not must_sign <= set(request.signed["names"].split(";")):
            return error(403, "AccessDenied", "A header is not signed.")
        if request.signed["signature"] != request.botocore_signature(secret):
            return error(403, "SignatureDoesNotMatch")
        if request.headers.get("x-amz-security-token") != token:
            return error(400, "ExpiredToken")
        return None

    def choose_action(self, request):
        with self.lock:
            for rule in self.rules:
                matches = re.search(rule.pattern, f"{request.method} {request.target}")
                if matches and rule.skip:
                    rule.skip -= 1
                elif matches and rule.fired < rule.times:
                    rule.fired += 1
                    return rule.action
        return self.forward

    def check_and_answer(self, request):
        action = self.refusal(request) or self.choose_action(request)
        return action if isinstance(action, Reply) else action(request)

    def forward(self, request, *, without="", query=None):
        """MinIO's reply to the request, less one header or with more in its query."""
        ours = ("authorization", "host", "x-amz-security-token", without)
        headers = {name: value for name, value in request.headers.items() if name not in ours}
        target = request.target + (f"&{urlencode(query)}" if query else "")
        signed = AWSRequest(request.method, self.minio.endpoint + target, headers, request.body)
        keys = Credentials(self.minio.access_key, self.minio.secret_key)
        S3SigV4Auth(keys, "s3", "us-east-1").add_auth(signed)
        return self.relay(Request(request.method, target, dict(signed.headers), request.body))

    def relay(self, request):
        """MinIO's reply to the request exactly as it is."""
        connection = http.client.HTTPConnection(urlsplit(self.minio.endpoint).netloc)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            reply = connection.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("transfer-encoding", None)
            return Reply(reply.status, reply.read(), headers)
        finally:
            connection.close()
