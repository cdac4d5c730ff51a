import shutil

import pytest

from tests.live.market import first_of_day, make_log, market_config, model_of
from tests.live.redis_server import RedisServer
from tests.serving.conftest import operators_listed_once  # noqa: F401
from xcrossnet_rec import export_bundle, load_config, prepare, train
from xcrossnet_rec.live.locations import open_store

LOG = make_log(0)
KNOWN = first_of_day(LOG, 3)


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["embedded", "redis"])
def location(request, tmp_path):
    """Where an empty store is."""
    if request.param == "embedded":
        return str(tmp_path / "store")
    server = request.getfixturevalue("redis_server")
    server.client.flushall()
    return server.url


@pytest.fixture
def store(location):
    return open_store(location)


@pytest.fixture(scope="session")
def early(tmp_path_factory):
    """A model with the state of the log's first three days."""
    return model_of(prepare(market_config(tmp_path_factory.mktemp("early"), LOG[:KNOWN])))


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    return model_of(prepare(market_config(tmp_path_factory.mktemp("whole"), LOG)))


@pytest.fixture(scope="session")
def market_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("market")
    small = {"model": {"name": "dnn", "embedding_dim": 4, "hidden": [8]}, "sharding.type": "none"}
    small |= {"train.epochs": 1, "train.device": "cpu", "train.threads": 1}
    small |= {"train.table_init_std": 0.3}
    config = load_config(market_config(folder, LOG[:KNOWN], lag="10m"), small)
    train(config, folder / "run", quiet=True)
    return export_bundle(folder / "run", folder / "bundle").path


@pytest.fixture
def bundle(market_bundle, tmp_path):
    return shutil.copytree(market_bundle, tmp_path / "bundle")
