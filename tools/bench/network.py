"""Hosts in network namespaces, on a bridge that has a namespace of its own and no way out.

The namespaces lose their names once they are wired, and live only while they are held open. So even
a process that is killed leaves none behind. The tests use this too."""

import ctypes
import os
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from .relay import Relay, serving

T = TypeVar("T")

INTERFACE = "eth0"  # of every host
SUBNET = "192.0.2"  # reserved for examples, so that no resolver or proxy is in it
SWITCH = f"{SUBNET}.1"
CLONE_NEWNET = 0x40000000


class NoNamespacesError(Exception):
    pass


def iproute(program: str, words: str) -> None:
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if not path:
        raise NoNamespacesError(f"network namespaces need `{program}`, from iproute2")
    done = subprocess.run([path, *words.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{program} {words}: {done.stderr.strip()}")


ip, tc = partial(iproute, "ip"), partial(iproute, "tc")


@dataclass(frozen=True)
class Namespace:
    path: str  # of its maker's descriptor, which other processes can open too

    def enter(self) -> None:
        """Moves this thread there, and so the threads and processes that it goes on to start."""
        with open(self.path, "rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    def call(self, work: Callable[..., T], *arguments: object) -> T:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.enter).result()
            return thread.submit(work, *arguments).result()


@dataclass(frozen=True)
class Host(Namespace):
    address: str
    port: str  # the switch's end of its link
    folder: Path  # stands for its disk

    @property
    def store(self) -> Path:
        return self.folder / "store"

    @property
    def environment(self) -> dict[str, str]:
        return {
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "no_proxy": SWITCH,
        }

    def wipe(self) -> None:
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def cut_off(self) -> None:
        """From the server, and not from the other hosts."""
        self.call(ip, f"route add unreachable {SWITCH}")

    def reconnect(self) -> None:
        self.call(ip, f"route delete unreachable {SWITCH}")

    def bytes_sent(self) -> int:
        table = self.call(Path("/proc/thread-self/net/dev").read_text)
        return int(table.partition(f"{INTERFACE}:")[2].split()[8])


@dataclass
class Network:
    switch: Namespace
    hosts: list[Host]
    relay: Relay  # its endpoint is the server's, for the hosts

    def limit(self, megabits: int) -> None:
        """Each host's link, in each direction."""
        bucket = f"root tbf rate {megabits}mbit burst 128kb latency 100ms"
        for host in self.hosts:
            host.call(tc, f"qdisc replace dev {INTERFACE} {bucket}")
            self.switch.call(tc, f"qdisc replace dev {host.port} {bucket}")


def add_namespace(names: ExitStack, held: ExitStack) -> tuple[str, str]:
    """Returns a name that lasts as long as `names`, and a path that lasts as long as `held`."""
    name = f"chunkpoint-{uuid.uuid4().hex}"
    try:
        ip(f"netns add {name}")
    except RuntimeError as refusal:
        raise NoNamespacesError(f"making network namespaces needs root: {refusal}") from None
    names.callback(ip, f"netns delete {name}")
    descriptor = os.open(f"/var/run/netns/{name}", os.O_RDONLY)
    held.callback(os.close, descriptor)
    ip(f"-n {name} link set lo up")
    return name, f"/proc/{os.getpid()}/fd/{descriptor}"


@contextmanager
def network(count: int, folder: Path, endpoint: str) -> Iterator[Network]:
    """The hosts reach the server at `endpoint`, on this process's loopback, through a relay that
    listens on the bridge."""
    with ExitStack() as held:
        with ExitStack() as names:
            middle, path = add_namespace(names, held)
            switch, hosts = Namespace(path), []
            ip(f"-n {middle} link add name br0 up type bridge")
            ip(f"-n {middle} address add {SWITCH}/24 dev br0")
            for index in range(count):
                name, path = add_namespace(names, held)
                host = Host(path, f"{SUBNET}.{10 + index}", f"port{index}", folder / f"host{index}")
                peer = f"peer name {INTERFACE} netns {name}"
                ip(f"-n {middle} link add name {host.port} up master br0 type veth {peer}")
                ip(f"-n {name} address add {host.address}/24 dev {INTERFACE}")
                ip(f"-n {name} link set {INTERFACE} up")
                host.folder.mkdir(parents=True)
                hosts.append(host)
        with serving(switch.call(Relay, endpoint, 0, SWITCH)) as relay:
            yield Network(switch, hosts, relay)
