import csv

import numpy as np
import pytest

import xcrossnet_rec

SCRIPT = "<script>alert(1)</script>"
IMAGE = '"><img src=x onerror=alert(2)>'
MATH = r"$\frac{$ 価格"


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A config for 1,500 rows with hostile names. Only `SCRIPT` times `size`, and `MATH`, count."""
    folder = tmp_path_factory.mktemp("shop")
    random = np.random.default_rng(0)
    left, right, noise = random.integers(0, 2, (3, 1500))
    price, age = random.normal(size=(2, 1500))
    logits = 2.5 * (2 * left - 1) * (2 * right - 1) + price
    labels = random.random(1500) < 1 / (1 + np.exp(-logits))
    columns = {
        "label": labels.astype(int),
        SCRIPT: np.array(["plain", IMAGE])[left],
        "size": np.array(["S", "L"])[right],
        "noise": np.array(["a", "b"])[noise],
        MATH: price.round(3),
        "age": age.round(3),
    }
    with (folder / "shop.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    kinds = dict.fromkeys([SCRIPT, "size", "noise"], "category")
    return xcrossnet_rec.load_config(
        {
            "data": {
                "train": str(folder / "shop.csv"),
                "cache": str(folder / "cache"),
                "scale": "standard",
                "split": {"valid": 0.2, "test": 0.2},
                "columns": kinds | dict.fromkeys([MATH, "age"], "number"),
            },
            "model": {"embedding_dim": 4, "product_size": 8, "cross_layers": 2, "hidden": [16]},
            "train": {"epochs": 2, "batch_size": 64, "dense_lr": 0.02, "table_init_std": 0.3}
            | {"device": "cpu", "threads": 1},
            "sharding": {"type": "none"},
        }
    ).spelled_out()


@pytest.fixture(scope="session")
def study(shop, tmp_path_factory):
    """The folder, results and overrides of two models at two widths, with two seeds."""
    out = tmp_path_factory.mktemp("study")
    overrides = {
        "compare": {"title": SCRIPT, "models": ["xcrossnet", "lr"], "seeds": 2},
        "compare.grid": {"model.cross_layers": [1, 2]},
    }
    return out, xcrossnet_rec.compare(shop, out, overrides, quiet=True), overrides


@pytest.fixture(scope="session")
def explained(shop, tmp_path_factory):
    """A run's folder and its explanation."""
    run = tmp_path_factory.mktemp("run")
    xcrossnet_rec.train(shop, run, quiet=True)
    return run, xcrossnet_rec.explain(run, row=3)
