"""`readout`, on logs that are written here, and its statistics against plain references."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy import stats
from typer.testing import CliRunner

from benchmarks.ab_coverage import SETTINGS, coverage
from xcrossnet_rec import UserError, readout
from xcrossnet_rec.cli import app
from xcrossnet_rec.experiments.ab_statistics import ArmRatio, Difference, chance_of_counts
from xcrossnet_rec.request_log.layout import LogLayout

TASKS = [
    {"kind": "binary", "name": "click", "positive": ["yes"], "optional": True},
    {"kind": "number", "name": "spent"},
]


def write_log(folder, *parts):
    """Each part is a file: its experiment, its share, and the users of each arm."""
    folder.mkdir()
    LogLayout.parse({"tasks": TASKS}).write(folder)
    for at, (experiment, share, *counts) in enumerate(parts):
        rows = [
            {"served_experiment": experiment, "served_share": share, "served_arm": arm}
            | {"served_unit": user, "served_propensity": 1.0, "click": "no" if place else "yes"}
            | {"spent": None if place else 3.0 * (arm == "treatment") + user % 2}
            for arm, count in zip(("control", "treatment"), counts, strict=True)
            for user in range(count)
            for place in range(2)
        ]
        parquet.write_table(pa.Table.from_pylist(rows), folder / f"{at}.parquet")
    return folder


def test_it_reads_the_latest_share_alone_and_counts_a_user_once(tmp_path, monkeypatch):
    monkeypatch.setattr("xcrossnet_rec.experiments.readout._MERGED_ROWS", 50)
    parts = ("old", 0.5, 9, 9), ("new", 0.1, 90, 10), ("new", 0.5, 40, 40), ("new", 0.5, 40, 40)
    found = readout(log := write_log(tmp_path / "log", *parts))
    assert found["arms"]["treatment"] == {"users": 40, "items": 160}
    assert [(x["experiment"], x["users"]) for x in found["others"]] == [("new", 100), ("old", 18)]
    figures = [(x["label"], x["per"], x["control"], x["difference"]) for x in found["metrics"]]
    assert figures == [
        ("click", "item", 0.5, 0),
        ("click", "user", 2, 0),
        ("spent", "item", 0.25, 1.5),
        ("spent", "user", 1, 6),
    ]
    early = readout(log, share=0.1)
    assert early["metrics"][0]["interval"] is None
    assert any("too early" in line for line in early.sections())
    with pytest.raises(UserError, match=r"It has 'new' at 0\.5, 'new' at 0\.1, 'old' at 0\.5"):
        readout(log, experiment="other")


@pytest.mark.parametrize("treated", [0, 300])
def test_a_sample_ratio_mismatch_withholds_the_verdict(treated, tmp_path):
    log = str(write_log(tmp_path / "log", ("new", 0.5, 400, treated)))
    result = CliRunner().invoke(app, ["readout", log])
    assert (result.exit_code, "Differences" in result.stdout) == (3, False)
    assert "Sample ratio mismatch" in result.stdout
    found = json.loads(CliRunner().invoke(app, ["readout", log, "--json"]).stdout)
    assert found["is_mismatched"]
    json.dumps(found, allow_nan=False)


def test_the_statistics_equal_plain_references():
    random = np.random.default_rng(0)
    shown = random.integers(1, 50, 40) * 1.0
    clicks = random.binomial(shown.astype(int), 0.2) * 1.0
    left_out = [np.delete(clicks, at).sum() / np.delete(shown, at).sum() for at in range(40)]
    assert ArmRatio.of(clicks, shown).variance == pytest.approx(39 * np.var(left_out))

    arms = random.uniform(0, 1, 50), random.uniform(0, 3, 35)
    found = Difference.of(*(ArmRatio.of(one, np.ones(len(one))) for one in arms))
    welch = stats.ttest_ind(*arms[::-1], equal_var=False).confidence_interval()
    assert found.interval == pytest.approx(tuple(welch), abs=1e-5)
    test = stats.power_divergence([880, 120], [900, 100], lambda_="log-likelihood")
    assert chance_of_counts(880, 120, 0.1) == pytest.approx(test.pvalue)


def test_the_intervals_hold_the_truth_where_one_by_rows_does_not():
    found = coverage(*SETTINGS["a tenth treated"], trials=600)
    assert all(0.925 < found[name] < 0.98 for name in ("an item", "a user", "lift"))
    assert found["naive"] < 0.85
    assert found["mismatch"] < 0.01
