"""Retrain over a week of synthetic days through TorchX, with a server running.

    python -m benchmarks.week [--rows 60000] [--days 7] [--ranks 2] [--seed 0] [key=value ...]

Afterwards it compares three models on the next day's rows, and submits a day of shuffled labels.
It exits with status 1 unless every check holds.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from xcrossnet_rec import evaluate, load_config, synth, train
from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.data.encoder import EncoderSpec
from xcrossnet_rec.storage import read_json

ROOT = Path(__file__).parent.parent
CONFIG = ROOT / "configs/synthetic/daily.yaml"


def submit(run: Path, bundle: Path, ranks: int, overrides: list[str]) -> dict[str, Any]:
    """Run a day's job, and return its record."""
    command = [sys.executable, "-m", "torchx.cli.main", "run", "-s", "local_cwd"]
    command += [f"{ROOT}/jobs/daily.py:daily", "-j", f"1x{ranks}", f"--config={CONFIG}"]
    command += [f"--out={run}", f"--bundle={bundle}", "--", *overrides]
    done = subprocess.run(command, capture_output=True, text=True)
    day = read_json(run / "day.json") if (run / "day.json").exists() else {"verdict": "pending"}
    if day["verdict"] != ("refused" if done.returncode else "accepted"):
        sys.exit(f"The job failed:\n{done.stdout}{done.stderr}")
    return day


@contextmanager
def serving(bundle: Path, log: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "xcrossnet_rec", "serve", str(bundle), "--port=0"]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                if server.poll() is not None:
                    sys.exit(f"The server ended:\n{log.read_text()}")
                time.sleep(0.2)
            yield found[0]
        finally:
            server.terminate()


def ask(url: str, body: bytes | None = None) -> Any:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def takes_up(url: str, bundle: Path, seconds: float = 60) -> bool:
    wanted, deadline = [Manifest.read(bundle).id], time.monotonic() + seconds
    while ask(f"{url}/v2/models/xcrossnet")["versions"] != wanted:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def with_shuffled_labels(day: Path, out: Path) -> Path:
    lines = day.read_text().splitlines(keepends=True)
    labels = random.Random(0).sample([line[0] for line in lines], len(lines))
    out.write_text("".join(label + line[1:] for label, line in zip(labels, lines, strict=True)))
    return out


def week(options: argparse.Namespace, folder: Path, stack: ExitStack) -> dict[str, bool]:
    truth = [
        synth(options.rows, folder / f"day_{day}.tsv", options.seed, day)
        for day in range(options.days + 1)
    ]
    *days, tomorrow = (one.path for one in truth)
    bundle, runs = folder / "bundle", folder / "runs"
    overrides = [f"data.cache={folder / 'cache'}", f"train.seed={options.seed}", *options.overrides]
    cap = load_config(CONFIG, overrides).data.max_size or sys.maxsize

    url, largest, evictions, taken_up = "", [], [], []
    print("day  verdict   parent AUC  new AUC  largest table   added  evicted  served")
    for number, file in enumerate(days):
        run = runs / file.stem
        day = submit(run, bundle, options.ranks, [*overrides, f"data.train={file}"])
        url = url or stack.enter_context(serving(bundle, folder / "server.log"))
        drift = read_json(run / "parent/report.json")["drift"] if day["parent"] else []
        largest.append(max(EncoderSpec.load(run / "encoder").layout.tables.values()))
        evictions.append(sum(column["evicted"] for column in drift))
        taken_up.append(takes_up(url, bundle))
        before = f"{day['baseline']['auc']:.4f}" if day["baseline"] else "-"
        print(
            f"{number:3}  {day['verdict']:8}  {before:>10}  {day['new']['auc']:7.4f}  "
            f"{largest[-1]:13,}  {sum(column['added'] for column in drift):6,}  "
            f"{evictions[-1]:7,}  {Manifest.read(bundle).id}",
            flush=True,
        )

    cold = [*overrides, f"data.train={days[-1]}", "data.split.test=0"]
    models = {"continued": bundle, "frozen first day": runs / days[0].stem}
    # The second cold start takes as many steps as the whole week did, and stops at its best.
    for name, epochs in {"cold start": 1, "cold start, best epoch": options.days}.items():
        models[name] = folder / f"cold-{epochs}"
        train(CONFIG, models[name], [*cold, f"train.epochs={epochs}"], quiet=True)
    scores = {name: evaluate(model, tomorrow) for name, model in models.items()}
    print(f"\nOn day {options.days}, where the best possible AUC is {truth[-1].best_auc:.4f}:")
    for name, metrics in scores.items():
        print(f"  {name:23} AUC {metrics['auc']:.4f}  logloss {metrics['logloss']:.4f}")

    def answers() -> list[Any]:
        return [ask(f"{url}/v2/models/xcrossnet"), ask(f"{url}/predict", example)]

    example = (bundle / "example.json").read_bytes()
    earlier = answers()
    shuffled = with_shuffled_labels(tomorrow, folder / "shuffled.tsv")
    day = submit(runs / "shuffled", bundle, options.ranks, [*overrides, f"data.train={shuffled}"])
    print(f"\nA day of shuffled labels: {day['reason'] or day['verdict']}\n")
    continued, *others = (metrics["auc"] for metrics in scores.values())
    return {
        f"tables stay within {cap:,} rows, by evicting": max(largest) <= cap and any(evictions),
        "the server takes up each accepted bundle": all(taken_up),
        "the continued model has the best next-day AUC": continued > max(others),
        "the shuffled day is refused": day["verdict"] == "refused",
        "the server answers as it did before": takes_up(url, bundle) and answers() == earlier,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rows": 60_000, "days": 7, "ranks": 2, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        checks = week(parser.parse_args(), Path(folder), stack)
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'}  {claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
