import numpy as np
import pytest

from tests.recommending.bookshop import BOOKS, NEW_BOOKS, ranker_config, recommender_config
from tests.serving.conftest import operators_listed_once  # noqa: F401
from tests.serving.shop import write_csv
from xcrossnet_rec import export_bundle, train


@pytest.fixture
def seeded_lots(monkeypatch):
    """Exploration draws from a generator with no seed."""
    draw, usual = np.random.default_rng(0), np.random.default_rng
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: draw if seed is None else usual(seed)
    )


def trained(factory, name, config):
    folder = factory.mktemp(name)
    train(config(folder), folder / "run", quiet=True)
    return folder / "run"


@pytest.fixture(scope="session")
def hstu_run(tmp_path_factory):
    return trained(tmp_path_factory, "hstu", lambda folder: recommender_config(folder, "hstu"))


@pytest.fixture(scope="session")
def counts_run(tmp_path_factory):
    return trained(tmp_path_factory, "counts", lambda x: recommender_config(x, "covisitation"))


@pytest.fixture(scope="session")
def ranker_run(tmp_path_factory):
    return trained(tmp_path_factory, "ranker", ranker_config)


@pytest.fixture(scope="session")
def catalogue(tmp_path_factory):
    """It has four new books, and has lost book 7."""
    books = [row for row in BOOKS + NEW_BOOKS if row["book"] != 7]
    return write_csv(tmp_path_factory.mktemp("catalogue") / "catalogue.csv", books)


@pytest.fixture(scope="session")
def bare_bundle(hstu_run):
    """Shared, as the others are, so a test that changes one works on a copy."""
    return export_bundle(hstu_run, hstu_run.parent / "bare").path


@pytest.fixture(scope="session")
def books_bundle(bare_bundle, catalogue):
    return export_bundle(bare_bundle, bare_bundle.with_name("books"), items=catalogue).path


@pytest.fixture(scope="session")
def ranker_bundle(ranker_run, catalogue):
    return export_bundle(ranker_run, ranker_run.parent / "alone", items=catalogue, key="book").path


@pytest.fixture(scope="session")
def both_bundle(ranker_bundle, counts_run):
    return export_bundle(ranker_bundle, ranker_bundle.with_name("both"), retriever=counts_run).path
