"""A relay to a server on loopback. It holds each HTTP request back for a while, and counts bytes.

Bytes are spliced inside the kernel, so it takes little from the cores that it shares."""

import fcntl
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

PIPE_BYTES = 1 << 20


def pump(source: socket.socket, sink: socket.socket, before: Callable[[int], None]) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    out, into = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while size := os.splice(source.fileno(), into, PIPE_BYTES):
            before(size)
            while size:
                size -= os.splice(out, sink.fileno(), size)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


class Connection(socketserver.BaseRequestHandler):
    """The first bytes from the client after any from the server begin a new request."""

    server: "Relay"
    answered = True

    def asking(self, size: int) -> None:
        with self.server.lock:
            self.server.sent += size
        if self.answered:
            self.answered = False
            time.sleep(self.server.delay)

    def answering(self, size: int) -> None:
        with self.server.lock:
            self.server.fetched += size
        self.answered = True

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            back = threading.Thread(
                target=pump, args=(upstream, self.request, self.answering), daemon=True
            )
            back.start()
            pump(self.request, upstream, self.asking)
            back.join()


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, endpoint: str, delay: float, address: str = "127.0.0.1") -> None:
        super().__init__((address, 0), Connection)
        self.target, self.delay = int(endpoint.rpartition(":")[2]), delay
        self.endpoint = f"http://{address}:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.sent = self.fetched = 0


@contextmanager
def serving(server: Relay) -> Iterator[Relay]:
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def relay(endpoint: str, delay: float) -> AbstractContextManager[Relay]:
    return serving(Relay(endpoint, delay))
