"""Live state under load: python -m benchmarks.live [--store redis://...]

One server gets 5,000 events a second, and another stays on the bundle's frozen state. They take
turns at `/recommend`, which retrieves 200 items and ranks them with a history and four counters.
Then the first takes events as fast as it can, while its memory is watched. The shop is synthetic.
"""

import argparse
import http.client
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from pydantic_core import to_json

import xcrossnet_rec as xc
from benchmarks.recommending import HISTORY, write_shop
from benchmarks.serving_load import server
from xcrossnet_rec.config.defaults import training_defaults

RATE, SLOWDOWN, GROWTH = 5000, 1.3, 1.1
ITEMS, USERS, START = 100_000, 20_000, 1_700_000_000 + 30 * 86_400
BULK = 10  # batches are posted as one while memory is watched
CLICKS = {"by": "user", "item": "item", "where": "clicked"}
DERIVED = {
    "item_history": {"kind": "sequence", "target": "item", "from_log": CLICKS},
    "item_shows": {"kind": "counter", "by": "item"},
    "item_lately": {"kind": "counter", "by": "item", "window": "10m"},
    "item_rate": {"kind": "counter", "by": "item", "of": "clicked", "half_life": "1h"},
    "user_rate": {"kind": "counter", "by": "user", "of": "clicked", "half_life": "1d"},
}


def export(folder: Path) -> Path:
    """Train a retriever and a ranker briefly, as one bundle, unless the folder has it."""
    if (bundle := folder / "bundle").exists():
        return bundle
    folder.mkdir(parents=True, exist_ok=True)
    write_shop(folder, ITEMS)
    columns = dict.fromkeys(["genre", "author"], "category") | {"price": "number"}
    data = {"train": str(folder / "log.parquet"), "cache": str(folder / "cache"), "lag": "60s"}
    data |= {"group": "user", "joins": [{"files": str(folder / "items.parquet"), "key": "item"}]}
    own: dict[str, Any] = {"labels": {"item": {"kind": "next_item", "where": "clicked"}}}
    own["columns"] = columns | {"item": {"kind": "category", "min_count": 1}}
    own["split"] = {"by": "time", "time": "time", "test": 0, "max_queries": 500}
    brief = {"sharding.type": "none", "train.max_steps": 30}
    keys = {"model.name": "sasrec", "model.embedding_dim": 64, "model.max_length": HISTORY}
    xc.train({"data": data | own}, folder / "retriever", brief | keys, quiet=True)

    columns |= {"user": "category", "item": "category", "time": "timestamp"} | DERIVED
    own = {"label": "clicked", "split": {"by": "time", "valid": 0.01, "test": 0}}
    config = xc.load_config({"data": data | own | {"columns": columns}})
    config = config.with_defaults(training_defaults(config, 100_000, 50_000, {}))
    xc.train(config, folder / "ranker", brief, quiet=True)
    return xc.export_bundle(folder / "ranker", bundle, retriever=folder / "retriever").path


def batches(size: int) -> Iterator[list[dict[str, Any]]]:
    """Yield events at `RATE` in the log's own time. A tenth are clicks, and a few items hot."""
    draw = np.random.default_rng(0)
    for first in count(0, size):
        columns = {
            "time": (START + np.arange(first, first + size) / RATE).round(4),
            "user": draw.integers(USERS, size=size),
            "item": draw.zipf(1.1, size) % ITEMS,
            "clicked": (draw.random(size) < 0.1).astype(int),
        }
        rows = zip(*(one.tolist() for one in columns.values()), strict=True)
        yield [dict(zip(columns, row, strict=True)) for row in rows]


class Client:
    def __init__(self, address: str) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=120)

    def post(self, route: str, **body: Any) -> Any:
        self._connection.request("POST", f"/{route}", to_json(body))
        answer = json.loads(self._connection.getresponse().read())
        assert not {"error", "degraded"} & answer.keys(), answer
        return answer

    def page(self, user: int) -> list[int]:
        found = self.post("recommend", context={"user": user}, top_k=20)
        return [one["item"] for one in found["items"]]

    def close(self) -> None:
        self._connection.close()


def cpu_clock(pid: int) -> Callable[[], float]:
    """Linux makes a process's clock of its id."""
    return lambda: time.clock_gettime(~pid << 3 | 2)


def post_and_look(client: Client, events: list[dict[str, Any]]) -> None:
    """Post a batch whose last event is a click on a user's first item, which must then be gone."""
    best = client.page(user := events[-1]["user"])[0]
    client.post("events", events=[*events[:-1], events[-1] | {"item": best, "clicked": 1}])
    assert best not in client.page(user), "an acknowledged click was not seen"


def compare(live: tuple[str, int], frozen: tuple[str, int], source: Any, options: Any) -> bool:
    """With `cpu_time`, requests follow the batches and do not overlap them."""
    clients, writer = [Client(x[0]) for x in (live, frozen)], Client(live[0])
    clocks = [cpu_clock(x[1]) if options.cpu_time else time.perf_counter for x in (live, frozen)]
    steps, taken, spent = round(options.seconds * RATE / options.batch), ([], []), [0.0]
    start, users = time.perf_counter(), count()

    def step(number: int) -> None:
        events, before = next(source), cpu_clock(live[1])()
        if number % 10:
            writer.post("events", events=events)
            spent.append(cpu_clock(live[1])() - before)
        else:
            post_and_look(writer, events)

    def feed() -> None:
        for number in range(steps):
            time.sleep(max(0, start + number * options.batch / RATE - time.perf_counter()))
            step(number)

    def ask() -> None:
        user = next(users) % 2000  # the bundle has their histories too
        for client, clock, own in zip(clients, clocks, taken, strict=True):
            before = clock()
            client.page(user)
            own.append(1000 * (clock() - before))

    if options.cpu_time:
        for number in range(steps):
            step(number)
            ask()
            ask()
        rate = options.batch / np.mean(spent)
    else:
        (feeder := threading.Thread(target=feed)).start()
        while feeder.is_alive():
            ask()
        rate = steps * options.batch / (time.perf_counter() - start)
    unit = "a second of the server's CPU" if options.cpu_time else "a second"
    print(f"{rate:,.0f} events {unit}, in batches of {options.batch}")
    for name, own in zip(("live", "frozen"), taken, strict=True):
        median, high = np.percentile(own, [50, 99])
        print(f"/recommend, {name}: median {median:.2f} ms, p99 {high:.2f}, of {len(own):,}")
    ratio = np.median(taken[0]) / np.median(taken[1])
    print(f"Live state takes {ratio:.2f} times as long.")
    return bool(ratio <= SLOWDOWN and rate >= 0.99 * RATE)


def watch_memory(live: tuple[str, int], source: Any, options: Any) -> bool:
    """Count the server's own pages, less those of files, which the system may take back."""
    process, peaks, size = psutil.Process(live[1]), [], BULK * options.batch
    tenth = options.events // size // 10
    print("| Events | Peak MB | Events a CPU second |\n| --- | --- | --- |")
    with closing(Client(live[0])) as client:
        for part in range(1, 11):
            peak, before = 0, cpu_clock(live[1])()
            for _ in range(tenth):
                client.post("events", events=[row for _ in range(BULK) for row in next(source)])
                peak = max(peak, (memory := process.memory_info()).rss - memory.shared)
            rate = tenth * size / (cpu_clock(live[1])() - before)
            print(
                f"| {part * tenth * size:,} | {peak / 1e6:,.0f} | {rate:,.0f} |",
                flush=True,
            )
            peaks.append(peak)
    return max(peaks[7:]) <= GROWTH * max(peaks[:5])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the bundle between calls")
    parser.add_argument("--store", help="an empty Redis database. Unset: the embedded store")
    parser.add_argument("--batch", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=60, help="of events beside requests")
    parser.add_argument("--events", type=int, default=10_000_000, help="while memory is watched")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        bundle, source = export(options.folder or Path(scratch)), batches(options.batch)
        live, frozen = (
            stack.enter_context(server(bundle, f"--store={store}"))
            for store in (options.store or f"{scratch}/live", f"{scratch}/frozen")
        )
        is_met = not options.events or watch_memory(live, source, options)
        is_met &= compare(live, frozen, source, options)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
