import os
from pathlib import Path

import pytest
from hypothesis import settings

from xcrossnet_rec import load_config, synth

ROOT = Path(__file__).parent.parent

# Ray reads this when it is imported, and then listens on the loopback alone.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("XCROSSNET_REAL_DATA")
    if not folder:
        pytest.skip("XCROSSNET_REAL_DATA names no folder of real rows, which may not be shipped")
    return Path(folder)


@pytest.fixture(scope="session")
def clicks(tmp_path_factory):
    """2,000 synthetic rows in Criteo's raw layout."""
    path = tmp_path_factory.mktemp("clicks") / "clicks.tsv"
    synth(2000, path)
    return path


@pytest.fixture(scope="session")
def tiny_config(clicks, tmp_path_factory):
    """A small XCrossNet on `clicks`, for one epoch of 13 steps. No key follows the data."""
    return load_config(
        ROOT / "configs/criteo/data.yaml",
        {
            "data.train": str(clicks),
            "data.cache": str(tmp_path_factory.mktemp("cache")),
            "data.min_count": 2,
            "model.embedding_dim": 8,
            "model.product_size": 8,
            "model.attention_size": 8,
            "model.cross_layers": 2,
            "model.hidden": [16],
            "train.batch_size": 128,
            "train.device": "cpu",
            "train.threads": 1,
        },
    ).spelled_out()
