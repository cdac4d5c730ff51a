import numpy as np
import pytest

from tests.models.building import layout
from xcrossnet_rec import UserError, load_config, prepare
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.learners.gbdt import _columns, fit_gbdt
from xcrossnet_rec.tasks.metrics import score


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A colour decides the click. `serial` is noise, which a leaky encoding would trust."""
    folder, draw = tmp_path_factory.mktemp("gbdt"), np.random.default_rng(0)
    colours = draw.integers(2, size=4000)
    labels = draw.random(4000) < np.where(colours, 0.4, 0.05)
    lines = [
        f"{int(label)},c{colour},s{row // 2}"
        for row, (label, colour) in enumerate(zip(labels, colours, strict=True))
    ]
    (folder / "rows.csv").write_text("\n".join(["label,colour,serial", *lines]))
    data = {
        "train": str(folder / "rows.csv"),
        "cache": str(folder / "cache"),
        "columns": {"colour": "category", "serial": "category"},
        "min_count": 1,
        "split": {"valid": 0.2, "test": 0.3},
    }
    return load_config({"data": data, "model": {"name": "gbdt", "leaves": 4, "feature_share": 1}})


def scored(config, overrides=()):
    config = load_config(config, overrides)
    prepared = prepare(config)
    probabilities = fit_gbdt(config, prepared)
    assert len(probabilities["valid"]) == prepared.splits["valid"].rows
    labels = np.concatenate([rows.labels for rows in prepared.splits["test"].batches(100)])
    return score(labels, probabilities["test"])


def test_it_learns_the_signal_and_not_its_own_labels(config):
    metrics = scored(config)
    assert metrics["auc"] > 0.72
    assert metrics["logloss"] < 0.46  # 0.436 is the best possible, 0.533 the base rate's
    assert scored(config) == metrics


def test_down_sampling_is_undone(config):
    metrics = scored(config, {"data.negative_sampling.keep": 0.3})
    assert metrics["calibration"] == pytest.approx(1, abs=0.1)


def test_too_few_rows_are_refused(config):
    with pytest.raises(UserError, match=r"model\.max_rows"):
        scored(config, {"model.max_rows": 3})


def test_a_list_gives_its_first_items():
    single, listed = layout(dense=0, fields=2).fields
    fields = (listed.model_copy(update={"ids_per_row": 1.3}), single)
    rows = Rows(
        dense=np.zeros((3, 0), np.float32),
        ids=np.array([1, 2, 3, 4, 7, 8, 9]),
        lengths=np.array([[3, 0, 1], [1, 1, 1]], np.int32),
        targets=np.zeros((3, 1), np.float32),
    )
    columns = _columns(rows, layout(dense=0, fields=2).model_copy(update={"fields": fields}))
    assert columns.categories.tolist() == [[1, 2, 7], [-1, -1, 8], [4, -1, 9]]
