"""The default recommender beside RecTools' SASRec and implicit's ALS, under leave-one-out.

    python -m benchmarks.next_item_rivals EVENTS.parquet --out RUNS --peers PYTHON

EVENTS has the columns user_id, item_id and time. Everything runs on one thread, and the test
figures all come from the models' own top ten, by one function. Run again, it goes on.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.next_item_peers import TOP, Log
from xcrossnet_rec import export_bundle, init, recommend
from xcrossnet_rec.display import from_lines
from xcrossnet_rec.storage import read_json, write_json

PEERS = {"sasrec": "RecTools' SASRec", "als": "implicit's ALS"}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"], "1")
# Our training keeps freed memory by itself, so the peers get that too.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
EPOCHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


def cpu_seconds(command, **env):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*map(str, command)], check=True, env=os.environ | ONE_THREAD | env)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


class Contest:
    def __init__(self, events, out):
        self.out = out
        table = pl.read_parquet(events).sort("user_id", "time", maintain_order=True)
        self.ids, items = np.unique(table["item_id"], return_inverse=True)
        users = np.unique(table["user_id"], return_inverse=True)[1]
        np.savez(out / "events.npz", users=users, items=items)
        self.log = Log(out / "events.npz")
        settings = ["data.split.by=leave_one_out", "train.threads=1"]
        self.config = init(events, out=out / "config.yaml", overrides=settings).path

    def peer(self, name, python):
        """Return the point that validated best, with its test pages."""
        if not (stored := self.out / f"{name}.npz").exists():
            script = Path(__file__).with_name("next_item_peers.py")
            cpu_seconds([python, script, name, self.out / "events.npz", stored], **KEEP_MEMORY)
        found = np.load(stored)
        best = max(json.loads(str(found["curve"])), key=lambda point: point["ndcg"])
        return best | {"pages": found["test"]}

    def ours(self, epochs=None):
        """Its time is the whole command's: imports, preparing, validating and testing too."""
        run = self.out / f"epochs-{epochs or 'default'}"
        if not (clock := run / "cpu.json").exists():
            command = [sys.executable, "-m", "xcrossnet_rec", "train", self.config, "--out", run]
            command += ["--no-report", f"data.cache={run}-cache", "data.workers=1"]
            write_json(clock, cpu_seconds(command + [f"train.epochs={epochs}"] * bool(epochs)))
        metrics = read_json(run / "metrics.json")
        return {
            "setting": f"train.epochs={epochs}" if epochs else "the defaults",
            "seconds": read_json(clock),
            "ndcg": metrics["valid"][f"ndcg@{TOP}"],
            "test": metrics["test"][f"ndcg@{TOP}"],
            "run": run,
        }

    def with_pages(self, point):
        """Ask the run's bundle for each user's page, given all but their last event."""
        log, run = self.log, point["run"]
        if not (stored := run / "pages.npy").exists():
            rows = log.before("test")
            events = pl.DataFrame({"user": log.users[rows], "id": self.ids[log.items[rows]]})
            users = events.group_by("user", maintain_order=True).agg(item_id_history="id")
            bundle = export_bundle(run, f"{run}-bundle").path
            found = recommend(bundle, users.rename({"user": "user_id"}), top_k=TOP)
            np.save(stored, self.ids.searchsorted(found["item"]).reshape(-1, TOP))
        return point | {"pages": np.load(stored)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peers", required=True, help="a Python with requirements-peers.txt")
    parser.add_argument("--race-only", action="store_true", help="skip the run with the defaults")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    contest = Contest(options.events, options.out)

    points = {title: contest.peer(name, options.peers) for name, title in PEERS.items()}
    rival = points[PEERS["sasrec"]]
    theirs = contest.log.metrics(rival["pages"], "test")["ndcg"]
    tried = (contest.ours(epochs) for epochs in EPOCHS)
    as_good = (x for x in tried if x["ndcg"] >= rival["ndcg"] and x["test"] >= theirs.mean())
    if level := next(as_good, None):
        points["ours, once it is as good on both splits"] = contest.with_pages(level)
    if not options.race_only:
        points["ours"] = contest.with_pages(contest.ours())

    lines = []
    for name, point in points.items():
        test = contest.log.metrics(point["pages"], "test")
        gaps = test["ndcg"] - theirs
        margin = 1.96 * gaps.std() / len(gaps) ** 0.5
        lines.append(
            {
                "model": name,
                "setting": point["setting"],
                "valid NDCG": f"{point['ndcg']:.4f}",
                "test recall": f"{test['recall'].mean():.4f}",
                "test NDCG": f"{test['ndcg'].mean():.4f}",
                "above RecTools, 95%": f"{gaps.mean():+.4f} ± {margin:.4f}",
                "CPU s": f"{point['seconds']:.0f}",
            }
        )
    print(from_lines(lines, "model", "setting"))


if __name__ == "__main__":
    main()
