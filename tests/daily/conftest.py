import shutil

import pytest

from benchmarks.ledger_kills import Shop
from xcrossnet_rec import load_config, synth
from xcrossnet_rec.export.network import reusing


@pytest.fixture(scope="session")
def days(tmp_path_factory):
    """Four consecutive days of 4,000 synthetic rows."""
    folder = tmp_path_factory.mktemp("days")
    return [synth(4000, folder / f"day_{day}.tsv", day=day).path for day in range(4)]


@pytest.fixture(scope="session")
def day_config(tiny_config, days):
    """Seven of the columns: C3 overflows its cap each day, C7 grows, and C2 is hashed."""
    dropped = {f"data.columns.{name}": None for name in tiny_config.data.columns}
    columns = {
        "I2": {"kind": "number"},
        "I5": {"kind": "number", "buckets": "quantile", "bins": 4},
        "I7": {"kind": "number"},
        "C2": {"kind": "category", "hash_size": 64},
        "C3": {"kind": "category", "max_size": 300},
        "C7": {"kind": "category"},
        "C20": {"kind": "category"},
    }
    settings = {"data.train": str(days[0]), "data.split.valid": 0.25, "train.dense_lr": 0.01}
    kept = {f"data.columns.{name}": column for name, column in columns.items()}
    return load_config(tiny_config, dropped | kept | settings)


@pytest.fixture(scope="session")
def two_deployed_days(tmp_path_factory):
    shop, traces = Shop(tmp_path_factory.mktemp("ledger").resolve() / "shop"), {}
    with reusing(traces):
        shop.begin()
    return shop, shutil.copytree(shop.folder, shop.folder.with_name("fresh")), traces


@pytest.fixture
def shop(two_deployed_days):
    """Days 0 and 1 are versions 1 and 2 of its bundle."""
    shop, fresh, traces = two_deployed_days
    shutil.rmtree(shop.folder, ignore_errors=True)
    shutil.copytree(fresh, shop.folder)
    with reusing(traces):
        yield shop
