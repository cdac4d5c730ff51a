"""Kill a stream's trainer, one of its ranks or its server at random, and count what was learnt.

    python -m benchmarks.stream_kills [--kafka] [--kills 12] [--ranks 2] [--seed 0]

Every synthetic event has an id of its own, and so a table row of its own. If all of those rows
have been updated, and the steps took no more rows than there are events, each was learnt once.
From a folder, the weights and the served scores must also equal an unbroken run's. `--kafka` reads
three uneven partitions and an idle one of librdkafka's mock cluster, which speaks the protocol.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from benchmarks.kills import wait_until
from benchmarks.week import ask, takes_up
from tests.ranks import CONTEXT, Ranks, run_ranks
from xcrossnet_rec import load, load_config, stream
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cluster.node import reserved_port
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.derive.side_table import hash_cells
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder

USERS, ROUND = 20, 400
START = 1_740_000_000


def events(first: int, count: int) -> pa.Table:
    """Draw consecutive events, ten seconds apart. Cheap items are clicked far more often."""
    numbers, draw = np.arange(first, first + count), np.random.default_rng([first, count])
    price = draw.normal(size=count).round(3)
    return pa.table(
        {
            "event": [f"e{number}" for number in numbers],
            "time": START + 10 * numbers,
            "user": [f"u{number}" for number in draw.integers(USERS, size=count)],
            "price": price,
            "clicked": (draw.random(count) < 1 / (1 + np.exp(4 * price))).astype(int),
        }
    )


def settings(source: Any, overrides: dict[str, Any] | None = None) -> Config:
    columns = {"event": {"kind": "category", "max_size": 20_000}, "user": "category"}
    columns |= {"price": "number", "seen": {"kind": "counter", "by": ["user"]}}
    data = {"train": str(source), "label": "clicked", "columns": columns, "lag": "1m"}
    data |= {"split": {"time": "time", "time_format": "epoch"}, "min_count": 1, "min_oov_share": 0}
    config = {
        "data": data | {"repeats": "keep"},  # so that the event log hides no repeat
        "model": {"name": "wide_deep", "embedding_dim": 4, "hidden": [8], "dropout": 0.1},
        "train": {"batch_size": 32, "dense_lr": 0.03, "device": "cpu", "threads": 1},
        "stream": {"min_rows": ROUND, "max_rows": 2 * ROUND},
    }
    return load_config(config, overrides or {})


class Topic:
    """A topic of four partitions, on a mock broker that lives in this object's producer."""

    def __init__(self, name: str = "clicks") -> None:
        from confluent_kafka import Producer

        self._producer, self._name = Producer({"test.mock.num.brokers": 1, "log_level": 0}), name
        (broker,) = self._producer.list_topics(name, timeout=60).brokers.values()
        self.url = f"kafka://{broker.host}:{broker.port}/{name}"

    def send(self, rows: list[Any]) -> None:
        for at, row in enumerate(rows):
            value = row if isinstance(row, bytes) else json.dumps(row)
            self._producer.produce(self._name, value, partition=(0, 0, 0, 0, 1, 1, 2)[at % 7])
        assert self._producer.flush(60) == 0


def newest(run: Path) -> StoredCheckpoint:
    return StoredCheckpoint(RunFolder(run).checkpoint(RunFolder(run).saved_steps()[-1]))


def learnt(run: Path) -> tuple[int, int]:
    """Count the rows that the steps took, and the events whose own row has been updated."""
    sums = (checkpoint := newest(run)).table("event", "row_sum")
    return checkpoint.progress.rows, int((sums.read(1, sums.rows).sum(1) > 0).sum())


def counted(bundle: Path) -> int:
    """Add up the served counter over all users."""
    (state,) = (x for x in Bundle(bundle).reader.tables.tables.values() if "seen" in x.columns)
    users = hash_cells([f"u{number}" for number in range(USERS)], FormatConfig())
    return round(sum(state.lookup([users], ["seen"])[0]["seen"].to_pylist()))


def differences(run: Path, other: Path) -> list[str]:
    ours, theirs = newest(run).pieces, newest(other).pieces
    return [
        name
        for name in theirs
        if not all(
            torch.equal(a.map(), b.map()) for a, b in zip(ours[name], theirs[name], strict=True)
        )
    ]


def catch_up(config: Config, site: Path) -> None:
    stream(config, site / "run", site / "bundle", until_idle=True, quiet=True)


def rounds_begun(run: Path) -> int:
    with suppress(FileNotFoundError):
        return max((int(x.name) for x in (run / "rounds").iterdir() if x.name.isdigit()), default=0)
    return 0


@contextmanager
def restarted_server(bundle: Path) -> Iterator[Any]:
    """Yield a function that kills any server of the bundle, starts another, and gives its URL."""
    servers: list[subprocess.Popen[bytes]] = []

    def restart() -> str:
        for server in servers:
            server.send_signal(signal.SIGKILL)
            server.wait()
        with reserved_port() as port:
            command = [
                sys.executable,
                "-m",
                "xcrossnet_rec",
                "serve",
                str(bundle),
                f"--port={port}",
            ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        servers[:] = [subprocess.Popen([*command, "--workers=1"], **quiet)]
        return f"http://127.0.0.1:{port}"

    try:
        yield restart
    finally:
        for server in servers:
            server.terminate()
            server.wait()


def kill_repeatedly(
    config: Config,
    site: Path,
    kills: int,
    ranks: int,
    seed: int,
    restart: Any = None,
    longest_wait: float = 0.0,
    job: Any = catch_up,
) -> list[str]:
    """Kill the job a little after every fourth round begins."""
    chance, victims = random.Random(seed), []
    for kill in range(kills):
        running = Ranks(ranks, job, config, site)
        wait_until(running, lambda kill=kill: rounds_begun(site / "run") >= 4 * kill + 2)
        time.sleep(chance.uniform(0, longest_wait))
        if restart and (site / "bundle").exists() and chance.random() < 0.5:
            restart()
            victims.append("the server")
        chosen = chance.choice([range(ranks), *([rank] for rank in range(ranks))])
        for rank in chosen:
            running.processes[rank].kill()
        victims.append("the trainer" if len(chosen) == ranks else f"rank {chosen[0]}")
        for process in running.processes:  # as the launcher does with a rank that is left waiting
            process.join(0.2)
            process.kill()
        running.outcomes()
    return victims


def trial(options: argparse.Namespace, folder: Path) -> dict[str, bool]:
    total, site, checks = ROUND * (5 * options.kills + 12), folder / "killed", {}
    parts = [events(first, ROUND) for first in range(0, total, ROUND)]
    if options.kafka:
        (topic := Topic()).send(pa.concat_tables(parts).to_pylist())
    for at, part in enumerate(() if options.kafka else parts):
        (folder / "logs").mkdir(exist_ok=True)
        parquet.write_table(part, folder / f"logs/{at}.parquet")
    # Checkpoints are rarer than versions, and both fall at other rounds in each attempt.
    often = {"stream.publish_every": "1s", "stream.checkpoint_every": "2s"}
    config = settings(topic.url if options.kafka else folder / "logs", often)
    with restarted_server(site / "bundle") as restart:
        urls: list[str] = []
        victims = kill_repeatedly(
            config,
            site,
            options.kills,
            options.ranks,
            options.seed,
            lambda: urls.append(restart()),
            0.5,
        )
        run_ranks(options.ranks, catch_up, config, site)
        print(f"{total:,} events. Killed: {', '.join(victims)}.")
        checks["each event was learnt once"] = learnt(site / "run") == (total, total)
        checks["each event is counted once in the bundle"] = counted(site / "bundle") == total
        rows = parts[-1].drop_columns(["clicked", "time"]).to_pylist()[:50]
        expected = load(site / "bundle").predict(rows)
        if not options.kafka:
            run_ranks(options.ranks, catch_up, config, unbroken := folder / "unbroken")
            different = differences(site / "run", unbroken / "run")
            checks["weights and optimizer state equal an unbroken run's"] = not different
            expected = load(unbroken / "bundle").predict(rows)
        url, deadline = urls[-1] if urls else restart(), time.monotonic() + 120
        while time.monotonic() < deadline:
            with suppress(OSError):
                if takes_up(url, site / "bundle"):
                    break
            time.sleep(0.2)
        served = ask(f"{url}/predict", json.dumps({"rows": rows}).encode())["probabilities"]
        checks["the server gives those scores"] = bool(np.allclose(served, expected, 0, 1e-6))
    return checks


def main() -> None:
    CONTEXT.set_forkserver_preload(["xcrossnet_rec.streaming.job", "torch._dynamo"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kafka", action="store_true")
    for name, default in {"kills": 12, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        checks = trial(parser.parse_args(), Path(folder))
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'}  {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
