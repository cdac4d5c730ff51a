"""Recall@50 of pages on KuaiRand's later days: python -m benchmarks.pages DIR --out OUT

DIR holds `log/DAY.parquet`. Both models learn from the bare log of the days before, with their
defaults. Each user who clicks in the later days then gets one page, as of the start of those days.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import xcrossnet_rec as xc
from benchmarks.raw_logs import DAYS, OUTCOMES

TOP_K, RESAMPLES = 50, 2000
USER, ITEM, TIME, CLICK = "user_id", "video_id", "time_ms", "is_click"


def export(earlier: list[str], out: Path) -> dict[str, Path]:
    """Train what OUT lacks, and return the three bundles."""
    keys = {"data.cache": str(out / "cache"), "data.split.test": 0}
    data = {"train": earlier, "group": USER, "split": {"time": TIME}}
    data |= {"labels": {ITEM: {"kind": "next_item", "where": CLICK}}}
    data["columns"] = {"duration_ms": "number"}
    if not (out / "both").exists():
        for name, model in {"popular": {"model.name": "popular"}, "retriever": {}}.items():
            xc.train({"data": data}, out / f"{name}.run", keys | model, quiet=True)
            xc.export_bundle(out / f"{name}.run", out / name)
        if not (config := out / "ranker.yaml").exists():
            xc.init(earlier, CLICK, config, ignore=[x for x in OUTCOMES if x != CLICK])
        xc.train(config, out / "ranker.run", keys, quiet=True)
        xc.export_bundle(out / "ranker.run", out / "both", retriever=out / "retriever.run")
    names = {"popular": "recent popularity", "retriever": "the retriever"}
    return {title: out / name for name, title in (names | {"both": "with the ranker"}).items()}


def recalls(bundle: Path, users: pl.DataFrame, clicks: pl.DataFrame) -> np.ndarray:
    """Return the share of each user's clicked videos that their page has."""
    pages = xc.recommend(bundle, users, top_k=TOP_K).select(USER, pl.col("item").alias(ITEM), hit=1)
    found = clicks.join(pages, on=[USER, ITEM], how="left").fill_null(0)
    return found.group_by(USER).agg(pl.col("hit").mean()).sort(USER)["hit"].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    options = parser.parse_args()
    (first, last), days = DAYS[options.split], sorted((options.folder / "log").iterdir())
    later = pl.read_parquet([day for day in days if first <= day.stem <= last]).sort(TIME)
    clicks = later.filter(pl.col(CLICK) == 1).select(USER, ITEM).unique()
    users = later.unique(USER, keep="first", maintain_order=True).join(clicks, on=USER, how="semi")
    users = users.select(USER, "tab", pl.lit(later[TIME][0]).alias(TIME))
    (out := options.out / options.split).mkdir(parents=True, exist_ok=True)
    bundles = export([str(day) for day in days if day.stem < first], out)

    print(f"{len(users):,} users and {len(clicks):,} clicks. Intervals are 95%, resampling users.")
    print(f"| Pages | Recall@{TOP_K} | Interval | Gain over popularity |\n" + "| --- " * 4 + "|")
    found = np.array([recalls(bundle, users, clicks) for bundle in bundles.values()])
    draw = np.random.default_rng(0)
    means = np.array(
        [found[:, draw.integers(len(users), size=len(users))].mean(1) for _ in range(RESAMPLES)]
    )
    for at, title in enumerate(bundles):
        own, gain = np.percentile([means[:, at], means[:, at] - means[:, 0]], [2.5, 97.5], axis=1).T
        gains = "{:+.4f} to {:+.4f}".format(*gain) if at else ""
        print(f"| {title} | {found[at].mean():.4f} | {own[0]:.4f} to {own[1]:.4f} | {gains} |")


if __name__ == "__main__":
    main()
