"""Check the off-policy estimate: how often its interval covers the truth, and against obp's.

    python -m benchmarks.off_policy coverage [--trials 400] [--requests 1000] [--explore 0.2]
    python -m benchmarks.off_policy obp

The first uses the server's own exploration and `evaluate`'s own estimator, on fixed scores in the
synthetic shop of `closed_loop`. The second needs `pip install --no-deps obp seaborn`, whose wheel
holds a sample of ZOZO's Open Bandit Dataset.
"""

import argparse
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import xcrossnet_rec as xc
from benchmarks.closed_loop import EXAMINED, SLOTS, USERS, Shop
from xcrossnet_rec.bundle.recommending.exploration import explore_page
from xcrossnet_rec.request_log.estimate import self_normalised


def coverage(options: Any) -> None:
    shop, random = Shop.draw(0, 0), np.random.default_rng(1)
    users, items = np.arange(USERS)[:, None], shop.on_sale(0)
    chances = shop.chances(users, items[None])
    logged = np.log(chances) + random.normal(0, 0.7, chances.shape)
    targets = {
        "the logging model": logged,
        "a close one": logged + random.normal(0, 0.1, chances.shape),
        "a better one": (logged + np.log(chances)) / 2,
        "an unrelated one": random.random(chances.shape),
    }
    pages = {name: np.argsort(-own)[:, :SLOTS] for name, own in targets.items()}
    truths = {name: (chances[users, page] * EXAMINED).mean() for name, page in pages.items()}
    order, novelty = np.argsort(-logged), 1 / np.square(1 + random.integers(0, 5, len(items)))
    weights = np.tile(novelty, (USERS, 1))
    weights[users, order[:, :SLOTS]] = 0

    found: dict[str, list[Any]] = {name: [] for name in targets}
    for _ in range(options.trials):
        visitors = random.integers(USERS, size=options.requests)
        slots = [
            explore_page(order[x, :SLOTS], order[x, SLOTS:], weights[x].copy(), options.explore)
            for x in visitors
        ]
        shown, _, propensities = map(np.array, zip(*slots, strict=True))
        clicks = random.random(shown.shape) < chances[visitors[:, None], shown] * EXAMINED
        for name, page in pages.items():
            own = (page[visitors] == shown) / propensities
            found[name].append(
                self_normalised(own.ravel(), 1.0 * clicks.ravel(), visitors.repeat(SLOTS))
            )
    print("Target | Truth | Mean estimate | Median width | Covered")
    for name, truth in truths.items():
        # With no matching slot there is no estimate, which counts as a miss.
        value, low, high = np.array([x[:3] if x else [np.nan] * 3 for x in found[name]]).T
        figures = truth, np.nanmean(value), np.nanmedian(high - low)
        covered = ((low <= truth) & (truth <= high)).mean()
        print(name, *(f"{x:.4f}" for x in figures), f"{covered:.1%}", sep=" | ")


def against_obp(_: Any) -> None:
    """The ranker learns the very rows that judge it, so that some of its slots have clicks."""
    from obp.ope import SelfNormalizedInverseProbabilityWeighting

    data = Path(find_spec("obp").origin).parent / "dataset/obd"
    user = [f"user_feature_{at}" for at in range(4)]
    names = {"position": "served_position", "propensity_score": "served_propensity"}
    print("Log | Slots | Matching | Ours | obp's | Interval")
    with tempfile.TemporaryDirectory() as scratch:
        folder, logs = Path(scratch), {}
        for policy in ("random", "bts"):
            rows = pl.read_csv(
                data / policy / "all/all.csv", columns=["item_id", "click", *user, *names]
            )
            logs[policy] = rows.rename(names)
            logs[policy].write_parquet(folder / f"{policy}.parquet")
        pl.DataFrame({"item_id": range(80)}).write_csv(folder / "items.csv")
        settings = {"train": str(folder / "*.parquet"), "label": "click", "item": "item_id"}
        settings |= {"columns": dict.fromkeys(["item_id", *user], "category"), "cache": scratch}
        xc.train({"data": settings, "model": {"name": "fm"}}, folder / "run", quiet=True)
        items = {"items": folder / "items.csv", "key": "item_id"}
        model = xc.load(bundle := xc.export_bundle(folder / "run", folder / "bundle", **items).path)
        pages: dict[Any, list[int]] = {}
        for policy, rows in logs.items():
            ours = xc.evaluate(bundle, folder / f"{policy}.parquet")["off_policy"]
            chosen = np.zeros((len(rows), 80, 3))
            for at, cells in enumerate(rows.select(user).rows()):
                if cells not in pages:
                    page = model.recommend(dict(zip(user, cells, strict=True)), 3)
                    pages[cells] = [one["item"] for one in page]
                chosen[at, pages[cells], [0, 1, 2]] = 1
            action, position = rows["item_id"].to_numpy(), rows["served_position"].to_numpy() - 1
            theirs = SelfNormalizedInverseProbabilityWeighting().estimate_policy_value(
                reward=rows["click"].to_numpy(),
                action=action,
                position=position,
                pscore=rows["served_propensity"].to_numpy(),
                action_dist=chosen,
            )
            matching = int(chosen[np.arange(len(rows)), action, position].sum())
            figures = (
                f"{ours['value']:.12f}",
                f"{theirs:.12f}",
                f"{ours['low']:.4f} to {ours['high']:.4f}",
            )
            print(policy, ours["slots"], matching, *figures, sep=" | ")
            assert abs(ours["value"] - theirs) < 1e-12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["coverage", "obp"])
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--requests", type=int, default=1000, help="in each trial")
    parser.add_argument("--explore", type=float, default=0.2)
    options = parser.parse_args()
    {"coverage": coverage, "obp": against_obp}[options.check](options)


if __name__ == "__main__":
    main()
