"""The launcher that each node runs: it starts the node's ranks, watches them, and restarts them.

It stands where torchrun would. Unlike torchrun it hears how the ranks of every node ended, so it
can report the first cause alone, and tell a user's mistake from a failure that is worth a retry.
"""

import ipaddress
import json
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from xcrossnet_rec.cluster.job import HOW_TO_RESUME, Job, LostContact
from xcrossnet_rec.cluster.link import Link, LostNode, listen
from xcrossnet_rec.cluster.ranks import Ranks, RankState, root_cause
from xcrossnet_rec.errors import Interrupted, UserError

GRACE_SECONDS = 5
"""How long the other ranks have to end by themselves, once one has failed."""
_TICK_SECONDS = 0.1


def run_node(job: Job, job_id: str = "", node: int = 0, host: str = "localhost") -> None:
    """Run this node's share of `job`. Every node raises the same error if it fails."""
    with (
        tempfile.TemporaryDirectory(prefix="xcrossnet-") as scratch,
        closing(Link(job, job_id, node, host)) as link,
        _stop_requests() as stop,
    ):
        for retry in range(job.max_retries + 1):
            try:
                link.meet(stop.is_set)
                _attempt(job, link, Path(scratch), stop)
                return
            except LostContact as error:
                if retry == job.max_retries or stop.is_set():
                    raise type(error)(f"{error}{HOW_TO_RESUME}") from None
                if node == 0 or isinstance(error, LostNode):
                    print(
                        f"{error} Restarting ({retry + 1} of {job.max_retries}).", file=sys.stderr
                    )


def _attempt(job: Job, link: Link, scratch: Path, stop: threading.Event) -> None:
    arguments = list(job.arguments)
    if job.config is not None:
        config = scratch / "config.yaml"
        config.write_text(json.dumps(job.config, ensure_ascii=False), "utf-8")
        arguments.insert(1, str(config))
    first = link.node * job.ranks_per_node
    ranks = Ranks(
        range(first, first + job.ranks_per_node), arguments, _environment(job, link), scratch
    )
    try:
        states = _watch(ranks, link, stop)
    finally:
        ranks.kill()
    if any(state["status"] != 0 for state in states):
        error = root_cause(states)
        if stop.is_set() and isinstance(error, LostContact):
            raise Interrupted(f"Stopped by a signal.{HOW_TO_RESUME}")
        raise error


def _watch(ranks: Ranks, link: Link, stop: threading.Event) -> list[RankState]:
    """Wait until all the job's ranks have ended, or one has failed and the grace is over."""
    deadline, has_asked = float("inf"), False
    while True:
        nodes = link.gather([ranks.states(), stop.is_set(), time.monotonic() > deadline])
        states, stops, overdue = zip(*nodes, strict=True)
        everyone = [state for node in states for state in node]
        if any(stops) and not has_asked:
            stop.set()
            ranks.ask_to_stop()
            has_asked = True
        if any(overdue) or all(state["status"] is not None for state in everyone):
            return everyone
        if any(state["status"] for state in everyone):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(_TICK_SECONDS)


def _environment(job: Job, link: Link) -> dict[str, str]:
    with listen() as probe:  # a new port each attempt, so that no old rank can answer on it
        free_port = probe.getsockname()[1]
    group = {
        "MASTER_ADDR": link.host,
        "MASTER_PORT": str(link.gather(free_port)[0]),
        "WORLD_SIZE": str(job.nodes * job.ranks_per_node),
        "GROUP_RANK": str(link.node),
    }
    return _gloo_interface(link) | job.env | group


def _gloo_interface(link: Link) -> dict[str, str]:
    """Gloo listens at the host name's address, which Debian and Ubuntu point at the loopback."""
    outward = {a for a in link.own_addresses() if not ipaddress.ip_address(a).is_loopback}
    if not outward or "GLOO_SOCKET_IFNAME" in os.environ:
        return {}
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return {}
    for interface, addresses in psutil.net_if_addrs().items():
        if outward & {address.address for address in addresses}:
            return {"GLOO_SOCKET_IFNAME": interface}
    return {}


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a flag, so that the ranks get the time to save."""
    stop = threading.Event()

    def note(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        stop.set()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    former = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


def main(job_id: str, node: str, host_variable: str, *packed: str) -> None:
    """The scheduler fills in the first three. `host_variable` holds node 0's name."""
    try:
        host = os.environ.get(host_variable) or "localhost"
        run_node(Job.unpack(list(packed)), job_id, int(node), host)
    except UserError as error:
        # Node 0 speaks for all, unless it may be the one that was lost.
        if node == "0" or isinstance(error, LostNode):
            print(f"Error: {error}", file=sys.stderr)
        else:
            time.sleep(1)  # a scheduler kills node 0 as soon as another node has failed
        sys.exit(error.exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
