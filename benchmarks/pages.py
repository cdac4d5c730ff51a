"""Recall@50 of pages on KuaiRand's later days: python -m benchmarks.pages DIR --out OUT

DIR holds `log/DAY.parquet`. Both models learn from the bare log of the days before, with `init`'s
configs. Each user who clicks in the later days then gets one page, as of the start of those days.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import xcrossnet_rec as xc
from benchmarks.raw_logs import DAYS, OUTCOMES

TOP_K, RESAMPLES = 50, 2000
USER, ITEM, TIME, CLICK = "user_id", "video_id", "time_ms", "is_click"
PAGES = {  # each one's bundle and `retriever_weight`
    "recent popularity": ("popular", 1),
    "the retriever": ("retriever", 1),
    "the retriever and the ranker": ("both", 1),
    "the same, with `retriever_weight` 0": ("both", 0),
}


def export(earlier: list[str], out: Path) -> None:
    """Train what OUT lacks, and export the three bundles."""
    keys = {"data.cache": str(out / "cache"), "data.split.test": 0}
    ignored = [name for name in OUTCOMES if name != CLICK]
    for name, recommend in {"retriever": True, "ranker": False}.items():
        if not (config := out / f"{name}.yaml").exists():
            xc.init(earlier, CLICK, config, ignore=ignored, recommend=recommend)
    if not (out / "both").exists():
        for name, model in {"popular": {"model.name": "popular"}, "retriever": {}}.items():
            xc.train(out / "retriever.yaml", out / f"{name}.run", keys | model, quiet=True)
            xc.export_bundle(out / f"{name}.run", out / name)
        xc.train(out / "ranker.yaml", out / "ranker.run", keys, quiet=True)
        xc.export_bundle(out / "ranker.run", out / "both", retriever=out / "retriever.run")


def recalls(bundle: Path, say: float, users: pl.DataFrame, clicks: pl.DataFrame) -> np.ndarray:
    """Return the share of each user's clicked videos that their page has."""
    pages = xc.recommend(bundle, users, top_k=TOP_K, retriever_weight=say)
    pages = pages.select(USER, pl.col("item").alias(ITEM), hit=1)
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
    export([str(day) for day in days if day.stem < first], out)

    print(f"{len(users):,} users and {len(clicks):,} clicks. Intervals are 95%, resampling users.")
    print(f"| Pages | Recall@{TOP_K} | Interval | Gain over popularity |\n" + "| --- " * 4 + "|")
    found = np.array([recalls(out / name, say, users, clicks) for name, say in PAGES.values()])
    draw = np.random.default_rng(0)
    means = np.array(
        [found[:, draw.integers(len(users), size=len(users))].mean(1) for _ in range(RESAMPLES)]
    )
    for at, title in enumerate(PAGES):
        own, gain = np.percentile([means[:, at], means[:, at] - means[:, 0]], [2.5, 97.5], axis=1).T
        gains = "{:+.4f} to {:+.4f}".format(*gain) if at else ""
        print(f"| {title} | {found[at].mean():.4f} | {own[0]:.4f} to {own[1]:.4f} | {gains} |")


if __name__ == "__main__":
    main()
