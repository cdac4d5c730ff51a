"""Hit@10 on news with live state: python -m benchmarks.fresh_news DIR --out OUT [--ages]

DIR holds Globo's clicks as `HOUR.parquet`. `init` and `train` get the hours before 168. The next
24 are replayed: each click is observed 60 s after it happens, and a sample of them ask for a page
first. With `--ages`, a stream learns on, and its weights of three ages are compared.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import polars as pl

import xcrossnet_rec as xc

USER, ITEM, TIME = "user_id", "click_article_id", "click_timestamp"
MINUTE = 60_000  # the log's times are in milliseconds
LAG, BORDER, TOP_K = MINUTE, 168, 10


def hours(folder: Path, first: int, end: int) -> list[str]:
    return [str(x) for x in sorted(folder.glob("*.parquet")) if first <= int(x.stem) < end]


def hits(bundle: Path, asked: pl.DataFrame, events: pl.DataFrame | None = None) -> np.ndarray:
    """Tell for each asked click whether its page had it. The `events` are observed once due."""
    model, posted, found = xc.load(bundle, threads=1), 0, []
    for user, item, time in asked.select(USER, ITEM, TIME).iter_rows():
        due = 0 if events is None else events[TIME].search_sorted(time - LAG, "right")
        for start in range(posted, due, 5000):
            model.observe(events[start : min(start + 5000, due)])
        posted = due
        found.append(item in [x["item"] for x in model.recommend({USER: user, TIME: time}, TOP_K)])
    return np.array(found)


def popular_hits(log: pl.DataFrame, asked: pl.DataFrame) -> np.ndarray:
    """The same for the most clicked of the last ten minutes, less the user's own."""
    users, items, times = (log[name].to_numpy() for name in (USER, ITEM, TIME))
    by_user, found = np.argsort(users, kind="stable"), []
    owners = users[by_user]
    for user, item, time in asked.select(USER, ITEM, TIME).iter_rows():
        start, end = times.searchsorted([time - LAG - 10 * MINUTE, time - LAG], "right")
        own = by_user[slice(*owners.searchsorted([user, user + 1]))]
        recent = items[start:end]
        some, counts = np.unique(
            recent[~np.isin(recent, items[own[own < end]])], return_counts=True
        )
        found.append(item in some[np.argsort(-counts, kind="stable")[:TOP_K]])
    return np.array(found)


def by_age(out: Path, later: pl.DataFrame, slots: int) -> dict[str, np.ndarray]:
    """Ask in slots of ten minutes that begin 50 minutes apart, and end with the day.

    The stream publishes as each begins. So its newest weights are up to ten minutes old, those
    before them up to an hour, and the first bundle's up to a day.
    """
    starts = later[TIME].max() - 10 * MINUTE - 50 * MINUTE * np.arange(slots, -1, -1)
    (feed := out / "feed").mkdir(exist_ok=True)
    served = out / "streamed"
    if not served.exists():
        xc.export_bundle(out / "run", served)
    for at, (since, start) in enumerate(zip([LAG, *starts], starts, strict=False)):
        if not (out / f"version-{at}").exists():
            due = later.filter(pl.col(TIME).is_between(since - LAG, start - LAG, "right"))
            due.write_parquet(feed / f"{at}.parquet")
            keys = {"data.train": str(feed), "data.cache": str(out / "cache")}
            xc.stream(out / "news.yaml", out / "stream", served, keys, until_idle=True, quiet=True)
            shutil.copytree(served, out / f"version-{at}")
    asked = [later.filter(pl.col(TIME).is_between(x, x + 10 * MINUTE)) for x in starts[1:]]
    found = {"weights a day old": hits(out / "bundle", pl.concat(asked), later)}
    for name, step in {"an hour old": 0, "ten minutes old": 1}.items():
        parts = [
            hits(out / f"version-{at}", own, later.filter(pl.col(TIME) > starts[at] - LAG))
            for at, own in enumerate(asked, step)
        ]
        found[name] = np.concatenate(parts)
    return found


def report(found: dict[str, np.ndarray]) -> None:
    """Each difference is from the first row, on the same clicks, with its standard error."""
    first = next(iter(found.values()))
    print(f"{len(first):,} clicks")
    for name, own in found.items():
        gains = own.astype(float) - first
        error = gains.std() / len(gains) ** 0.5
        print(f"{name:<24} {own.mean():.4f}  {gains.mean():+.4f} +- {error:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--queries", type=int, default=15_000, help="how many clicks ask")
    parser.add_argument("--ages", action="store_true")
    parser.add_argument("--slots", type=int, default=3, help="of ten minutes each, with --ages")
    arguments = parser.parse_args()
    folder, out = arguments.folder, arguments.out.resolve()
    if not (out / "bundle").exists():
        out.mkdir(parents=True, exist_ok=True)
        xc.init(hours(folder, 0, BORDER), out=out / "news.yaml", overrides=["data.lag=60s"])
        xc.train(out / "news.yaml", out / "run", {"data.cache": str(out / "cache")})
        xc.export_bundle(out / "run", out / "bundle")
    later = pl.read_parquet(hours(folder, BORDER, BORDER + 24))
    if arguments.ages:
        report(by_age(out, later, arguments.slots))
        return
    asked = later.sample(min(arguments.queries, len(later)), seed=0).sort(TIME)
    found = {"ten-minute popularity": popular_hits(pl.read_parquet(hours(folder, 0, 999)), asked)}
    found["live state"] = hits(out / "bundle", asked, later)
    report(found | {"the frozen bundle": hits(out / "bundle", asked)})


if __name__ == "__main__":
    main()
