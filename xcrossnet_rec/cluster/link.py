"""The link between a job's launchers, over which each hears how all the others' ranks fare.

Every node holds one connection to node 0, and messages are lines of JSON.
"""

import hashlib
import json
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from xcrossnet_rec.cluster.job import Job, LostContact
from xcrossnet_rec.errors import Interrupted, UserError

_FIRST_PORT, _PORT_CHOICES = 20_000, 9_000  # below the range that Linux hands out itself
_SPARE_PORTS = 4
_GREETING_SECONDS = 2
_LINE_BYTES = 1 << 24


class LostNode(LostContact):
    """The link has failed, so each node knows only its own side of the story."""


def listen(port: int = 0) -> socket.socket:
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_GREETING_SECONDS)
        self.connection, self._lines = connection, connection.makefile("rb")

    def send(self, message: Any) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        line = self._lines.readline(_LINE_BYTES)
        if not line.endswith(b"\n"):
            raise ConnectionResetError
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self.connection.close()


class Link:
    """This node's end of the link. `host` is node 0's name, as this node knows it."""

    def __init__(self, job: Job, job_id: str, node: int, host: str) -> None:
        self.node, self.host, self._job = node, host, job
        digest = hashlib.sha256(job_id.encode())
        self._greeting = digest.hexdigest()  # tells this job from whatever else holds a port
        first = job.port or _FIRST_PORT + int(self._greeting, 16) % _PORT_CHOICES
        self._ports = range(first, first + 1 + _SPARE_PORTS)
        self._peers: dict[int, _Peer] = {}

    def meet(self, is_stopping: Callable[[], bool]) -> None:
        """Wait until all the nodes are connected. It does nothing if they already are."""
        if self._peers or self._job.nodes == 1:
            return
        deadline = time.monotonic() + self._job.timeout_seconds
        with ExitStack() as stack:
            server = stack.enter_context(self._listen()) if self.node == 0 else None
            while missing := self._missing():
                if is_stopping():
                    raise Interrupted("Stopped by a signal, before the nodes had met.")
                if time.monotonic() > deadline:
                    self.close()
                    raise LostNode(
                        f"Node {self.node} waited {self._job.timeout_seconds} s "
                        f"(train.timeout_seconds) for node {', '.join(map(str, missing))}. Check "
                        f"that all nodes have started, and can reach node 0 ({self.host}) on "
                        f"port {self._ports[0]}."
                    )
                if server is None:
                    self._call()
                else:
                    self._answer(server)
        for peer in self._peers.values():
            peer.connection.settimeout(self._job.timeout_seconds)

    def gather(self, value: Any) -> list[Any]:
        """Every node's `value`, in the order of the nodes."""
        other = 0
        try:
            if self.node > 0:
                self._peers[0].send(value)
                return self._peers[0].receive()
            values = [value]
            for other in sorted(self._peers):
                values.append(self._peers[other].receive())
            for other in self._peers:
                self._peers[other].send(values)
            return values
        except OSError as error:
            self.close()
            cause = "has died or left"
            if not isinstance(error, ConnectionError):
                seconds = self._job.timeout_seconds
                cause = f"is stuck or cut off: no word in {seconds} s (train.timeout_seconds)"
            raise LostNode(f"Node {self.node} lost node {other}, which {cause}.") from None

    def own_addresses(self) -> set[str]:
        """The addresses at which the other nodes see this one."""
        addresses = (peer.connection.getsockname()[0] for peer in self._peers.values())
        return {address.removeprefix("::ffff:") for address in addresses}

    def close(self) -> None:
        while self._peers:
            self._peers.popitem()[1].close()

    def _missing(self) -> list[int]:
        expected = range(1, self._job.nodes) if self.node == 0 else [0]
        return [node for node in expected if node not in self._peers]

    def _listen(self) -> socket.socket:
        for port in self._ports:
            with suppress(OSError):
                server = listen(port)
                server.settimeout(0.2)
                return server
        raise UserError(
            f"Node 0 cannot listen on any port from {self._ports[0]} to {self._ports[-1]}. "
            "Name another with --port."
        )

    def _answer(self, server: socket.socket) -> None:
        with suppress(OSError, ValueError), ExitStack() as unless_kept:
            peer = _Peer(server.accept()[0])
            unless_kept.callback(peer.close)
            peer.send(self._greeting)
            if (node := peer.receive()) in self._missing():
                peer.send("welcome")
                self._peers[node] = peer
                unless_kept.pop_all()

    def _call(self) -> None:
        for port in self._ports:
            with suppress(OSError, ValueError), ExitStack() as unless_kept:
                peer = _Peer(socket.create_connection((self.host, port), _GREETING_SECONDS))
                unless_kept.callback(peer.close)
                if peer.receive() == self._greeting:
                    peer.send(self.node)
                    peer.connection.settimeout(self._job.timeout_seconds)
                    peer.receive()  # node 0 may have given up on a slow answer
                    self._peers[0] = peer
                    unless_kept.pop_all()
                    return
        time.sleep(0.2)
