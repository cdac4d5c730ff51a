"""The papers' configs, against the sizes that their authors report."""

from pathlib import Path

import pytest
import torch

from tests.models.building import layout
from xcrossnet_rec import load_config
from xcrossnet_rec.models.registry import LEARNERS, build_model, resolve

CONFIGS = Path(__file__).parents[2] / "configs"
TABLE_3 = [
    *("lr", "gbdt", "fm", "afm", "ffm", "ccpm", "wide_deep", "cross", "dcn", "fnn", "deepfm"),
    *("ipnn", "pin", "cin", "xdeepfm", "fgcnn", "autogroup", "xcrossnet"),
]


def outline(config, dense, fields):
    with torch.device("meta"):
        return build_model(config, layout(dense, fields))


# The authors' table rows include a padding row for each field, as does their count.
@pytest.mark.parametrize(
    ("data", "fields", "table_rows", "logged"),
    [
        ("criteo", 39, 910_747, 15_944_754),
        ("avazu", 24, 3_750_999, 240_735_242),
        ("ml1m", 7, 9_751, 201_728),
        ("kdd12", 13, 4_668_096, 74_866_354),
        ("ipinyou", 16, 665_765, 10_885_728),
        ("kkbox", 13, 91_756, 20_074_766),
    ],
)
def test_fcn_has_the_parameters_in_its_authors_logs(data, fields, table_rows, logged):
    config = load_config(CONFIGS / data / "fcn.yaml")
    columns = config.data.features.values()
    assert sum(len(getattr(column, "parts", [column])) for column in columns) == fields
    model = outline(config, fields, fields)
    dense = sum(parameter.numel() for parameter in model.parameters())
    assert dense + table_rows * sum(model.groups.values()) == logged


@pytest.mark.parametrize(("data", "fields"), [("criteo", 39), ("avazu", 24), ("ipinyou", 16)])
def test_table_2_has_a_config_for_each_model_of_table_3(data, fields):
    for name in TABLE_3:
        config = load_config(CONFIGS / data / "table2" / f"{name}.yaml")
        train = config.train
        assert resolve(config.model).name == name
        assert (train.batch_size, train.table_optimizer, train.table_rate) == (2000, "adam", 1e-3)
        if name not in LEARNERS:
            assert list(outline(config, 13, fields).parameters())


def test_the_paper_config_is_table_2s_model_and_can_take_its_optimizer():
    table_2 = load_config(CONFIGS / "criteo/table2/xcrossnet.yaml")
    overrides = ["sharding.type=none", "train.table_optimizer=adam"]
    paper = load_config(CONFIGS / "criteo/xcrossnet_paper.yaml", overrides)
    assert paper.model.model_dump() == table_2.model.model_dump()
    assert paper.train.model_dump() == table_2.train.model_dump()
