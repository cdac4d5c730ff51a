"""`/recommend` on one thread as the catalogue grows: python -m benchmarks.recommending

A request retrieves 200 items, ranks them with XCrossNet, and applies the rules. The shop is
synthetic, with a few bestsellers in each genre, and both models are trained briefly.
"""

import argparse
import http.client
import json
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import xcrossnet_rec as xc
from benchmarks.serving import median_ms
from benchmarks.serving_load import server
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.recommending.index import ExactIndex
from xcrossnet_rec.bundle.recommending.rules import PageRules
from xcrossnet_rec.bundle.request import Budget
from xcrossnet_rec.config.defaults import training_defaults

HISTORY, GENRES, RANKER_ROWS, ASKED = 50, 200, 20_000, 100
TARGET_MS, TARGET_RECALL, TARGET_GROWTH = 15, 0.95, 2
RULES = {"exclude": list(range(20)), "max_per": {"author": 2}, "filter": {"in_stock": 1}}
REQUESTS: dict[str, dict[str, Any]] = {
    "no rules": {},
    "`exclude`, `max_per`, and a filter that 90% pass": RULES,
    "a filter that 10% pass": RULES | {"filter": {"price": {"lt": 11}}},
    "a filter that 10% pass, by genre": RULES | {"filter": {"genre": {"gte": 180}}},
    "a filter that 0.05% pass": RULES | {"filter": {"genre": 7, "price": {"lt": 11}}},
}


def write_shop(folder: Path, size: int) -> None:
    """Every item is bought at least once, so each has a row of its own in the table."""
    draw, ids = np.random.default_rng(0), np.arange(size)
    items = {"item": ids, "genre": ids % GENRES, "author": draw.integers(size // 20, size=size)}
    items |= {"price": draw.uniform(1, 101, size).round(2), "in_stock": draw.random(size) < 0.9}
    parquet.write_table(pa.table(items), folder / "items.parquet")
    by_genre = ids[np.lexsort((draw.random(size), ids % GENRES))]
    bought = by_genre.reshape(-1, HISTORY)  # each user keeps to one genre
    hits = bought[:, :1] % GENRES + GENRES * (draw.zipf(1.3, (len(bought), 10)) % (size // GENRES))
    bought = draw.permuted(np.hstack([bought, hits]), axis=1)
    times = 1_700_000_000 + np.sort(draw.integers(30 * 86_400, size=bought.shape))
    log = {"user": np.arange(len(bought)).repeat(bought.shape[1]), "item": bought.ravel()}
    log |= {"time": times.ravel(), "clicked": draw.integers(2, size=bought.size)}
    parquet.write_table(pa.table(log), folder / "log.parquet")
    parquet.write_table(pa.table(log)[:RANKER_ROWS], folder / "shown.parquet")


def export(folder: Path, size: int) -> Path:
    """Train both models and export them as one bundle, unless the folder has it."""
    if (bundle := folder / "bundle").exists():
        return bundle
    folder.mkdir(parents=True, exist_ok=True)
    write_shop(folder, size)
    items = folder / "items.parquet"
    columns = dict.fromkeys(["genre", "author"], "category") | {"price": "number"}
    data = {"cache": str(folder / "cache"), "group": "user"}
    data["joins"] = [{"files": str(items), "key": "item"}]
    own = {"train": str(folder / "log.parquet"), "labels": {"item": "next_item"}}
    own["columns"] = columns | {"item": {"kind": "category", "min_count": 1}}
    own["split"] = {"by": "leave_one_out", "time": "time", "test": 0, "max_queries": 500}
    brief = {"sharding.type": "none", "train.max_steps": 30}
    keys = {"model.name": "sasrec", "model.embedding_dim": 64, "model.max_length": HISTORY}
    xc.train({"data": data | own}, folder / "retriever", brief | keys, quiet=True)

    history = {"kind": "sequence", "target": "item", "from_log": {"by": "user", "item": "item"}}
    columns |= {"user": "category", "item": "category", "time": "timestamp"}
    own = {"train": str(folder / "shown.parquet"), "label": "clicked", "split": {"by": "time"}}
    config = xc.load_config({"data": data | own | {"columns": columns | {"item_history": history}}})
    config = config.with_defaults(training_defaults(config, 100_000, 50_000, {}))
    xc.train(config, folder / "ranker", brief, quiet=True)
    start = time.process_time()
    found = xc.export_bundle(folder / "ranker", bundle, retriever=folder / "retriever", items=items)
    print(f"{size:,} items: exported in {time.process_time() - start:.0f} CPU s. {found.retriever}")
    return bundle


def recalls(path: Path) -> dict[str, float]:
    """Find the share of the exact top 100 among the 200 retrieved, by the index alone."""
    retriever = Bundle(path, threads=1).retriever
    exact = ExactIndex(retriever.by_product.vectors)
    queries = [retriever.query({"user": user}, Budget()).vector for user in range(0, 300, 6)]
    found = {}
    for name, rules in REQUESTS.items():
        allowed = PageRules.read(retriever.items, **rules).allowed
        pairs = (
            (exact.search(x, 100, allowed), retriever.by_product.search(x, 200, allowed))
            for x in queries
        )
        found[name] = float(np.mean([np.isin(*pair).mean() for pair in pairs]))
    return found


def asking(connection: http.client.HTTPConnection, rules: dict[str, Any]) -> Any:
    bodies = ({"context": {"user": user}, "top_k": 20} | rules for user in range(ASKED))
    turns = cycle([json.dumps(body).encode() for body in bodies])

    def ask() -> None:
        connection.request("POST", "/recommend", next(turns))
        assert len(json.loads(connection.getresponse().read())["items"]) == 20

    return ask


def cpu_seconds(servers: list[int]) -> float:
    """Add up this process's time and the servers'. Linux makes a process's clock of its id."""
    return time.process_time() + sum(time.clock_gettime(~pid << 3 | 2) for pid in servers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to keep the bundles between calls")
    parser.add_argument("--items", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        paths = [export((options.folder or Path(scratch)) / str(x), x) for x in options.items]
        found, calls = recalls(paths[-1]), []
        servers = [stack.enter_context(server(path)) for path in paths]
        clock = partial(cpu_seconds, [pid for _, pid in servers])
        clock = clock if options.cpu_time else time.perf_counter
        for address, _ in servers:
            connection = stack.enter_context(closing(http.client.HTTPConnection(address)))
            calls += [asking(connection, rules) for rules in REQUESTS.values()]
        times = np.reshape(median_ms(calls, options.repeats, clock), (len(paths), -1)).T
    sizes = " | ".join(f"{size:,} items, ms" for size in options.items)
    print(f"| Request | {sizes} | Exact top 100 found |\n" + "| --- " * (len(paths) + 2) + "|")
    for (name, recall), own in zip(found.items(), times, strict=True):
        print(f"| {name} | {' | '.join(f'{ms:.1f}' for ms in own)} | {recall:.1%} |")
    is_quick = times.max() <= TARGET_MS and (times[:, -1] / times[:, 0]).max() <= TARGET_GROWTH
    sys.exit(not (is_quick and min(found.values()) >= TARGET_RECALL))


if __name__ == "__main__":
    main()
