"""Kill a server, a worker or Redis under load: python -m benchmarks.live_kills

Three clients post batches until each is acknowledged, and send one in five again. An event that was
acknowledged once and lost would be missing at the end. Redis is started here, on the loopback.
"""

import argparse
import http.client
import json
import random
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import xcrossnet_rec as xc
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.live.follower import LiveModel
from xcrossnet_rec.live.locations import open_store

ITEMS, CLIENTS, BATCH, START = 50, 3, 100, 1_700_000_000


def export(folder: Path) -> Path:
    draw = random.Random(0)
    rows = [f"{START - x},{x % 9},{x % ITEMS},{draw.randrange(2)}" for x in range(1, 2001)]
    (folder / "log.csv").write_text("\n".join(["time,user,item,clicked", *rows]))
    counters = {"shown": {"kind": "counter", "by": "item"}}
    counters["rate"] = {"kind": "counter", "by": "item", "of": "clicked"}
    data = {"train": folder / "log.csv", "cache": folder / "cache", "label": "clicked", "lag": "1m"}
    data |= {"columns": {"item": "category", **counters}, "split": {"by": "time", "time": "time"}}
    settings = {"model.name": "lr", "train.max_steps": 2, "sharding.type": "none"}
    xc.train({"data": data}, folder / "run", settings, quiet=True)
    return xc.export_bundle(folder / "run", folder / "bundle").path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Process:
    """One of our own, which is started again whenever it is killed."""

    def __init__(self, *command: Any) -> None:
        self._command = list(map(str, command))
        self._start()

    def _start(self) -> None:
        self.process = psutil.Popen(
            self._command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def close(self) -> None:
        workers = self.process.children()
        self.process.kill()
        self.process.wait()
        while any(_is_alive(one) for one in workers):  # they hold the port
            time.sleep(0.02)

    def restart(self) -> None:
        self.close()
        self._start()

    def kill_a_worker(self) -> None:
        while True:  # until one has come back, if both are dead
            with suppress(psutil.NoSuchProcess, IndexError):
                children = filter(_is_alive, self.process.children())
                workers = [x for x in children if "spawn_main" in " ".join(x.cmdline())]
                return random.choice(workers).kill()
            time.sleep(0.05)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def post(port: int, route: str, body: Any, tally: Counter[str]) -> Any:
    """Send it until it is acknowledged."""
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            connection.request("POST", f"/{route}", json.dumps(body))
            answer = connection.getresponse()
            assert answer.status in (200, 503), answer.read()
            if answer.status == 200 and "degraded" not in (found := json.load(answer)):
                return found
        tally["retries"] += 1
        time.sleep(0.1)


def send(number: int, port: int, stop: threading.Event, sent: list[Any], tally: Any) -> None:
    draw, moment = random.Random(number), START
    while not stop.is_set():
        events = [
            {"time": (moment := moment + 1), "user": number, "item": draw.randrange(ITEMS)}
            | {"clicked": draw.randrange(2)}
            for _ in range(BATCH)
        ]
        tally["stored but unanswered"] += post(port, "events", {"events": events}, tally)["repeats"]
        sent.extend(events)
        if draw.random() < 0.2:
            post(port, "events", {"events": events}, tally)


def trial(bundle: Path, folder: Path, with_redis: bool, kills: int) -> bool:
    port, store, sent, tally = free_port(), str(folder / "store"), list[Any](), Counter[str]()
    with ExitStack() as stack:
        victims = {}
        if with_redis:
            store = f"redis://127.0.0.1:{(redis_port := free_port())}/0"
            command = ["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--dir", folder]
            redis = Process(*command, "--appendonly", "yes", "--appendfsync", "always")
            victims["Redis"] = stack.enter_context(closing(redis)).restart
        command = [sys.executable, "-m", "xcrossnet_rec", "serve", bundle, f"--port={port}"]
        server = stack.enter_context(closing(Process(*command, "--workers=2", f"--store={store}")))
        victims |= {"the server": server.restart, "a worker": server.kill_a_worker}
        stop = threading.Event()
        clients = [
            threading.Thread(target=send, args=(x, port, stop, sent, tally), daemon=True)
            for x in range(CLIENTS)
        ]
        for client in clients:
            client.start()
        for name in random.sample([*victims] * kills, len(victims) * kills):
            goal = len(sent) + 5 * BATCH
            while len(sent) < goal:
                time.sleep(0.01)
            time.sleep(random.uniform(0, 0.3))
            victims[name]()
            tally[f"kills of {name}"] += 1
        stop.set()
        for client in clients:
            client.join()
        rows = [{"item": item} for item in range(ITEMS)]
        served = [post(port, "predict", {"rows": rows}, tally)["probabilities"] for _ in range(20)]
        (restarted := LiveModel(frozen := Bundle(bundle), open_store(store))).catch_up()
    before, after = (
        model.reader.parse({"item": list(range(ITEMS))}, "{}").columns["shown"]
        for model in (frozen, restarted.latest)
    )
    errors = after - before - np.bincount([one["item"] for one in sent], minlength=ITEMS)
    (alone := xc.load(bundle)).observe(sent)
    gap = np.abs(np.array(served) - alone.predict(rows)).max()
    print(f"{'Redis' if with_redis else 'Embedded'}: {len(sent):,} events, {dict(tally)}")
    print(f"  lost {abs(errors.clip(max=0).sum()):.0f}, counted twice {errors.clip(0).sum():.0f}")
    print(f"  the running workers' scores are within {gap:.1e} of an unbroken model's")
    return not errors.any() and gap < 1e-6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="of each kind, on each store")
    kills = parser.parse_args().kills
    random.seed(0)
    with TemporaryDirectory() as scratch:
        bundle = export(Path(scratch))
        results = [trial(bundle, Path(scratch), x, kills) for x in (False, True)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
