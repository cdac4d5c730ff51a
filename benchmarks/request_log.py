"""Measure what the request log costs, and check it while servers are killed.

    python -m benchmarks.request_log cost BUNDLE [--pages 20000 100000]
    python -m benchmarks.request_log kills BUNDLE [--kills 4]

BUNDLE must answer `/recommend` for `{"user_id": N}`, as those of `closed_loop --out` do.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

import httpx
import polars as pl

from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.recommending.rules import PageRules
from xcrossnet_rec.request_log import joining
from xcrossnet_rec.request_log.columns import LogColumns
from xcrossnet_rec.request_log.events import event_records
from xcrossnet_rec.request_log.folder import LogFolder
from xcrossnet_rec.request_log.pages import Served, request_records
from xcrossnet_rec.request_log.request_id import RequestId

SETTLE = """
import sys, time
from xcrossnet_rec.request_log.joining import LogFolder, settle
start = time.process_time()
settle(LogFolder(sys.argv[1]), time.time())
print(time.process_time() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def cost(bundle: Path, folder: Path, options: Any) -> None:
    """Pages have ten items and one click each, and all fall into one period."""
    model = Bundle(bundle, 1)
    columns, items = LogColumns(model), model.recommend({}, PageRules.read(model.items)).items
    print("Pages | Worker's us a page | and an event | Join, CPU s | Peak MB | Bytes a row")
    for count in options.pages:
        log, spent = LogFolder(folder / str(count)), Counter[str]()
        joining.reopen(log, columns.roles)
        for first in range(0, count, 100):
            pages, clicks = [], []
            for user in range(first, first + 100):
                id, body = RequestId.new(user * 1000, 1000), {"context": {"user_id": user}}
                own = [one | {"score": random.random()} for one in items]
                pages.append(Served(id, "recommend", model, {}, json.dumps(body).encode(), own))
                clicks.append(
                    {"request_id": str(id), "user_id": user, columns.item: items[0]["item"]}
                )
            start = time.process_time()
            log.append("requests", request_records(columns, pages), 1000)
            spent["page"] += (middle := time.process_time()) - start
            log.append("events", event_records(columns, clicks, 0), 1000)
            spent["event"] += time.process_time() - middle
        seconds, peak = subprocess.check_output([sys.executable, "-c", SETTLE, log.path]).split()
        size = log.file(1000).stat().st_size / count / len(items)
        figures = *(1e6 * x / count for x in spent.values()), float(seconds), int(peak) / 1000, size
        print(f"{count:,}", *(f"{x:.1f}" for x in figures), sep=" | ")


def kills(bundle: Path, folder: Path, options: Any) -> None:
    """Two servers of two workers share a log. Each click goes to either, until one takes it."""
    bundle, log, stop = shutil.copytree(bundle, folder / "bundle"), folder / "log", Event()
    servers: dict[int, tuple[subprocess.Popen[str], str]] = {}

    def start(at: int) -> None:
        line = [sys.executable, "-m", "xcrossnet_rec", "serve", str(bundle), "--port=0"]
        line += [f"--log={log}", "--log-window=3s", "--workers=2"]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(line, text=True, start_new_session=True, **quiet)
        url = re.search(r"http://\S+", process.stdout.readline())[0]
        httpx.get(f"{url}/v2/health/ready", timeout=120, trust_env=False)
        servers[at] = process, url

    def visit() -> tuple[set[str], set[Any], int]:
        shown, clicked, reads = set(), set(), 0
        with httpx.Client(trust_env=False) as client:

            def post(route: str, body: Any) -> Any:
                while True:
                    with suppress(httpx.HTTPError):
                        url = servers[random.randrange(2)][1]
                        return client.post(url + route, json=body).raise_for_status().json()

            while not stop.wait(0.05):
                user = {"user_id": random.randrange(300)}
                page = post("/recommend", {"context": user, "top_k": 3})
                id, item = page["request_id"], random.choice(page["items"])["item"]
                post("/events", {"events": [user | {"request_id": id, "item_id": item}]})
                shown.add(id)
                clicked.add((id, item))
                for file in sorted(log.glob("2*/[!.]*"))[-1:]:
                    reads += len(pl.read_parquet(file)) > 0
        return shown, clicked, reads

    try:
        for at in range(2):
            start(at)
        with ThreadPoolExecutor() as threads:
            visits = threads.submit(visit)
            try:
                for turn in range(options.kills):
                    time.sleep(random.uniform(2, 4))
                    os.killpg(servers[turn % 2][0].pid, signal.SIGKILL)
                    start(turn % 2)
            finally:
                stop.set()
        shown, clicked, reads = visits.result()
    finally:
        for process, _ in servers.values():
            process.terminate()
            process.wait()
    files = LogFolder(log).files()
    rows = pl.concat(map(pl.read_parquet, files), how="diagonal_relaxed")
    found = Counter(rows.filter(pl.col("clicked") == 1).select("request_id", "item_id").rows())
    lost = shown - set(rows.filter(pl.col("served_position").is_not_null())["request_id"])
    print(
        f"{len(shown)} pages and clicks, {options.kills} kills, {len(files)} files, {reads} reads."
    )
    print(f"Clicks lost: {len(clicked - found.keys())}. Doubled: {found.total() - len(found)}.")
    print(f"Pages that a killed worker still held: {len(lost)}.")
    assert found == Counter(clicked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["cost", "kills"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--pages", type=int, nargs="+", default=[20_000, 100_000])
    parser.add_argument("--kills", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"cost": cost, "kills": kills}[options.check](options.bundle, Path(folder), options)


if __name__ == "__main__":
    main()
