"""Run a synthetic shop whose items turn over: serve, log, click and retrain, day after day.

    python -m benchmarks.closed_loop [--days 10] [--requests 1000] [--seed 0] [--recommender]

The shop writes its catalogue, sends requests and posts clicks. All else is commands, which run in
this process to save their start, but for the server. Every arm starts from the same bundle, and
meets the same visitors with the same luck.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import polars as pl

from xcrossnet_rec import UserError
from xcrossnet_rec.cli import app

USERS, GENRES, SLOTS = 300, 6, 8
NEW_A_DAY, LIFE = 20, 10  # so 200 items are on sale
EXAMINED = 1 / np.sqrt(np.arange(1, SLOTS + 1))
ARMS = {"explore": 0.1, "no exploration": 0.0, "frozen": 0.0}
START = np.datetime64("2024-03-01T00:00:00")


@dataclass
class Shop:
    """An item has a genre, which the catalogue states, and an appeal, which only clicks show."""

    tastes: np.ndarray
    genres: np.ndarray
    appeal: np.ndarray

    @classmethod
    def draw(cls, days: int, seed: int) -> "Shop":
        random, items = np.random.default_rng(seed), NEW_A_DAY * (LIFE + days)
        genres = (random.integers(GENRES, size=size) for size in (USERS, items))
        return cls(*genres, random.normal(size=items))

    def on_sale(self, day: int) -> np.ndarray:
        return np.arange(NEW_A_DAY * day, NEW_A_DAY * (day + LIFE))

    def chances(self, user: Any, items: Any) -> np.ndarray:
        """Of a click on each of these items, in the top slot."""
        logits = -3 + self.appeal[items] + (self.genres[items] == self.tastes[user])
        return 1 / (1 + np.exp(-logits))

    def write_catalogue(self, items: np.ndarray, path: Path) -> None:
        genres = [f"genre {one}" for one in self.genres[items]]
        pl.DataFrame({"item_id": items, "genre": genres}).write_csv(path)

    def visits(self, day: int, count: int, seed: int) -> Iterator[tuple[int, str, np.ndarray]]:
        """Yield each one's user and time, and its luck in each slot."""
        random = np.random.default_rng([seed, day])
        for at in range(count):
            moment = START + np.timedelta64(86_400 * day + 86_400 * at // count, "s")
            yield int(random.integers(USERS)), f"{moment}Z", random.random(SLOTS)


def command(*words: Any) -> str:
    """Run `xcrossnet WORDS`, and return what it printed or why the gate refused."""
    with contextlib.redirect_stdout(io.StringIO()) as text:
        try:
            app(list(map(str, words)), standalone_mode=False)
        except UserError as error:
            if type(error).__name__ != "GateRefused":
                raise
            return f"Refused. {error}"
    return text.getvalue()


@contextlib.contextmanager
def serving(*words: Any) -> Iterator[httpx.Client]:
    line = [sys.executable, "-m", "xcrossnet_rec", "serve", "--port=0", *map(str, words)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+", server.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def first_day(shop: Shop, folder: Path, options: Any) -> None:
    """Before there is a model, the shop shows items at random and keeps a log of its own."""
    random, rows = np.random.default_rng(options.seed), []
    for user, moment, luck in shop.visits(0, 2 * options.requests, options.seed):
        items = random.choice(shop.on_sale(0), SLOTS, replace=False)
        clicks = luck < shop.chances(user, items) * EXAMINED
        rows += [(user, item, moment, int(x)) for item, x in zip(items, clicks, strict=True)]
    log = pl.DataFrame(rows, ["user_id", "item_id", "time", "clicked"], orient="row")
    log.write_csv(folder / "first.csv")
    shop.write_catalogue(shop.on_sale(0), folder / "items.csv")
    with contextlib.chdir(folder):
        task = ["--label", "clicked", *["--recommend"] * options.recommender]
        settings = ["data.lag=10m", f"data.cache={folder}/cache", "train.threads=1"]
        command("init", "first.csv", "--join", "items.csv", "--out", "shop.yaml", *task, *settings)
        command("retrain", "shop.yaml", "--out", "start/day-0", "--bundle", "start/bundle")


def run_arm(name: str, shop: Shop, folder: Path, options: Any) -> list[dict[str, Any]]:
    own = shutil.copytree(folder / "start", folder / name.replace(" ", "-"))
    bundle, log, days, learns = own / "bundle", own / "log", [], name != "frozen"
    logging = ["--log", log, "--log-window=2s"] * learns
    with serving(bundle, "--poll-seconds=0.1", *logging) as client:
        for day in range(1, options.days + 1):
            shop.write_catalogue(shop.on_sale(day), today := folder / "today.csv")
            shop.write_catalogue(np.arange(shop.on_sale(day)[-1] + 1), folder / "items.csv")
            command("export", bundle, "--out", bundle, "--items", today, "--key", "item_id")
            wanted = json.loads((bundle / "manifest.json").read_text())["id"]
            while client.post("/recommend", json={"top_k": 0}).headers["X-Bundle-Id"] != wanted:
                time.sleep(0.1)
            days.append({"arm": name, "day": day} | trade(shop, day, client, name, options))
            while learns and any(log.glob("_pending/*.requests")):
                time.sleep(0.2)
            if learns and day < options.days:
                run = ["--out", own / f"day-{day}", "--bundle", bundle, f"data.train={log}"]
                said = command("retrain", folder / "shop.yaml", *run)
                days[-1]["refused"] = said.startswith("Refused") and said
            print(days[-1], file=sys.stderr)
    if learns:
        shown = pl.read_parquet(f"{log}/*/*.parquet", columns=["clicked"])["clicked"]
        assert shown.sum() == sum(one["clicks"] for one in days), "the log has other clicks"
    return days


def trade(shop: Shop, day: int, client: httpx.Client, arm: str, options: Any) -> dict[str, Any]:
    clicks, expected, new, events = 0, 0.0, 0, []
    for at, (user, moment, luck) in enumerate(shop.visits(day, options.requests, options.seed), 1):
        asked = {"context": {"user_id": user, "time": moment}, "top_k": SLOTS, "drop_seen": False}
        page = client.post("/recommend", json=asked | {"explore": ARMS[arm]})
        page = page.raise_for_status().json()
        items = np.array([one["item"] for one in page["items"]])
        chances = shop.chances(user, items) * EXAMINED
        clicked = items[luck < chances].tolist()
        clicks, expected = clicks + len(clicked), expected + chances.sum()
        new += int((items > shop.on_sale(0)[-1]).sum())
        events += [
            {"request_id": page["request_id"], "user_id": user, "item_id": x} for x in clicked
        ]
        if arm != "frozen" and events and (at % 10 == 0 or at == options.requests):
            client.post("/events", json={"events": events}).raise_for_status()
            events = []
    return {"clicks": clicks, "expected": round(expected), "new": new}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=10)
    parser.add_argument("--requests", type=int, default=1000, help="a day")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recommender", action="store_true", help="in place of a ranker")
    parser.add_argument("--arms", nargs="+", default=list(ARMS), choices=list(ARMS))
    parser.add_argument("--out", type=Path, help="keep the logs and runs here")
    options = parser.parse_args()
    shop = Shop.draw(options.days, options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.out or Path(scratch)).absolute()).mkdir(exist_ok=True)
        first_day(shop, folder, options)
        print("Arm | Clicks | Expected | On the last day | Slots of new items | Days refused")
        for name in options.arms:
            days = run_arm(name, shop, folder, options)
            clicks, expected, new = (
                sum(x[key] for x in days) for key in ("clicks", "expected", "new")
            )
            share = new / (options.days * options.requests * SLOTS)
            refused = sum(bool(one.get("refused")) for one in days)
            cells = (
                name,
                f"{clicks:,}",
                f"{expected:,}",
                days[-1]["clicks"],
                f"{share:.0%}",
                refused,
            )
            print(*cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
