"""Train on two nodes in separate network namespaces, cut the link between them, and resume.

    python -m benchmarks.cut_link [--timeout 20]

It needs root and `ip`. The namespaces are joined to each other and to nothing else.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from torchx.specs import macros

from benchmarks.kills import last_saved, small_config
from xcrossnet_rec.cluster import components
from xcrossnet_rec.config import Config

ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Outcome(NamedTuple):
    seconds_to_end: float
    cut: list[tuple[int, str]]
    """Each node's exit status and output."""
    saved_step: int
    resumed: list[tuple[int, str]]


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def two_namespaces() -> Iterator[list[str]]:
    names = [f"xcrossnet-{os.getpid()}-{node}" for node in range(2)]
    with ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip(
            "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1]
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                _ip("-n", name, "link", "set", device, "up")
        yield names


@contextmanager
def _nodes(namespaces: list[str], config: Path, run: Path, *overrides: str) -> Iterator[list]:
    """Start what the component asks a scheduler to start, one node in each namespace."""
    role = components.train(*overrides, config=str(config), out=str(run), j="2x1").roles[0]
    with ExitStack() as stack:
        nodes = []
        for number, namespace in enumerate(namespaces):
            node = macros.Values("", "cut-link", str(number), "FIRST_NODE").apply(role)
            command = ["ip", "netns", "exec", namespace, node.entrypoint, *node.args]
            env = os.environ | {"FIRST_NODE": ADDRESSES[0]}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            nodes.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            stack.callback(nodes[-1].kill)
        yield nodes


def _ends(nodes: list[subprocess.Popen]) -> list[tuple[int, str]]:
    outputs = [node.communicate(timeout=600)[0] for node in nodes]
    return [(node.returncode, output) for node, output in zip(nodes, outputs, strict=True)]


def drill(config: Config, folder: Path, namespaces: list[str], timeout: int) -> Outcome:
    file, run = folder / "config.yaml", folder / "run"
    file.write_text(config.to_yaml())
    settings = ("checkpoint.every_steps=5", "train.patience=null")
    endless = ("train.max_steps=100000", f"train.timeout_seconds={timeout}")
    with _nodes(namespaces, file, run, *settings, *endless) as nodes:
        while not last_saved(run):
            if any(node.poll() is not None for node in nodes):
                raise RuntimeError(f"the job ended before the cut: {_ends(nodes)}")
            time.sleep(0.05)
        _ip("-n", namespaces[1], "link", "set", "wire", "down")
        cut_at = time.monotonic()
        cut = _ends(nodes)
        seconds = time.monotonic() - cut_at
    _ip("-n", namespaces[1], "link", "set", "wire", "up")
    saved = last_saved(run)
    with _nodes(namespaces, file, run, *settings, f"train.max_steps={saved + 10}") as nodes:
        return Outcome(seconds, cut, saved, _ends(nodes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=int, default=20, help="train.timeout_seconds")
    timeout = parser.parse_args().timeout
    with tempfile.TemporaryDirectory() as scratch, two_namespaces() as namespaces:
        outcome = drill(small_config(Path(scratch)), Path(scratch), namespaces, timeout)
    for title, nodes in {"Cut": outcome.cut, "Resumed": outcome.resumed}.items():
        for number, (status, output) in enumerate(nodes):
            print(f"--- {title}: node {number} ended with status {status}\n{output}")
    print(f"Time-out {timeout} s: both nodes ended {outcome.seconds_to_end:.1f} s after the cut.")
    if any(status for status, _ in outcome.resumed):
        raise SystemExit("The job did not resume.")


if __name__ == "__main__":
    main()
