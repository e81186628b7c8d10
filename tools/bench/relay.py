"""A relay to a server on loopback. It delays HTTP requests, limits the rate, and counts bytes.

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


class Link:
    """One direction of a link that all the connections share. A rate of 0 is no limit."""

    def __init__(self, bits_a_second: float) -> None:
        self.rate, self.free_at, self.lock = bits_a_second, 0.0, threading.Lock()

    def carry(self, size: int) -> None:
        if not self.rate:
            return
        with self.lock:
            due = self.free_at = max(self.free_at, time.perf_counter()) + 8 * size / self.rate
        time.sleep(max(0, due - time.perf_counter()))


class Connection(socketserver.BaseRequestHandler):
    """The first bytes from the client after any from the server begin a new request."""

    server: "Relay"
    answered = True

    def asking(self, size: int) -> None:
        with self.server.lock:
            self.server.sent += size
        self.server.up.carry(size)
        if self.answered:
            self.answered = False
            time.sleep(self.server.delay)

    def answering(self, size: int) -> None:
        with self.server.lock:
            self.server.fetched += size
        self.server.down.carry(size)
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

    def __init__(
        self, endpoint: str, delay: float, address: str = "127.0.0.1", rate: float = 0
    ) -> None:
        super().__init__((address, 0), Connection)
        self.target, self.delay = int(endpoint.rpartition(":")[2]), delay
        self.endpoint = f"http://{address}:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.sent = self.fetched = 0
        self.up, self.down = Link(rate), Link(rate)


@contextmanager
def serving(server: Relay) -> Iterator[Relay]:
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def relay(endpoint: str, delay: float, rate: float = 0) -> AbstractContextManager[Relay]:
    return serving(Relay(endpoint, delay, rate=rate))
