"""A new user or item gets a sensible score."""

import numpy as np
import pytest

from tests.data.logs import prepared_from, save
from xcrossnet_rec import init, load, train


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Ids alone, none of them rare. Half the users mostly click, and half mostly do not."""
    random = np.random.default_rng(0)
    users, items = random.integers(60, size=4000), random.integers(20, size=4000)
    clicks = random.random(4000) < np.where(users % 2, 0.85, 0.15)
    rows = [
        {"label": int(click), "user": f"u{user}", "item": f"i{item}"}
        for click, user, item in zip(clicks, users, items, strict=True)
    ]
    return save(tmp_path_factory.mktemp("ids") / "log.csv", rows)


def test_hidden_ids_train_the_oov_row_and_only_in_training(log, tmp_path):
    columns = {"user": "category", "item": "category"}
    prepared = prepared_from(tmp_path, log, columns, min_oov_share=0.05)
    trained, validated = (next(prepared.splits[one].batches(4000)) for one in ("train", "valid"))
    hidden = trained.ids.reshape(2, -1) == 0
    assert hidden.mean(axis=1) == pytest.approx([0.05, 0.05], abs=0.012)
    assert hidden.all(axis=0).mean() < 0.01
    assert not trained.dense[hidden.T].any()  # the frequency does not give the id away
    assert validated.ids.all()


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("xcrossnet", {"data.min_oov_share": 0}), ("xcrossnet", {}), ("dcnv2", {}), ("lr", {})],
)
def test_a_new_user_scores_near_the_base_rate(model, overrides, log, tmp_path):
    config = init(log, "label", tmp_path / "config.yaml").config
    quick = {"train.epochs": 4, "sharding.type": "none", "data.cache": str(log.parent / "cache")}
    metrics = train(config, tmp_path / "run", quick | overrides | {"model.name": model}, quiet=True)
    assert metrics["valid"]["auc"] > 0.75
    rows = [{"user": "new", "item": f"i{at}"} for at in range(20)]
    assert load(tmp_path / "run").predict(rows).mean() == pytest.approx(0.5, abs=0.1)
