import csv
import shutil
from math import prod
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import logit
from typer.testing import CliRunner

import xcrossnet_rec
from tests.experiments.conftest import MATH, SCRIPT
from xcrossnet_rec import UserError, explain, load_config
from xcrossnet_rec.cli import app
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.experiments.columns import columns_of, describe_cell
from xcrossnet_rec.experiments.internals import expand
from xcrossnet_rec.layers.cross import DenseCross


def test_the_planted_pair_and_the_useful_columns_lead(explained):
    found = explained[1]
    first, second, _ = found["field_pairs"]
    assert first["columns"] == [SCRIPT, "size"]
    assert 1.5 < first["strength"] < 3.5  # planted: 2.5
    assert second["strength"] < first["strength"] / 4
    assert {one["column"] for one in found["importance"][:3]} == {SCRIPT, "size", MATH}
    assert np.shape(found["attention"]) == (3, 2)
    assert np.sum(found["attention"]) == pytest.approx(1)
    assert all(len(term["columns"]) in (2, 3) for term in found["polynomial"])


def test_a_row_of_a_file_is_shown_as_it_reads_and_its_shares_add_up(explained, shop, tmp_path):
    run = shutil.copytree(explained[0], tmp_path / "run")
    with Path(shop.data.train).open(newline="", encoding="utf-8") as file:
        raw = list(csv.DictReader(file))[7]
    shown = CliRunner().invoke(app, ["explain", str(run), shop.data.train, "--row=7"]).stdout
    assert f"{SCRIPT} \N{MULTIPLICATION SIGN} size" in shown
    row = xcrossnet_rec.storage.read_json(run / "explanation.json")["row"]
    del raw["label"]
    assert {one["column"]: one["value"] for one in row["effects"]} == raw
    assert row["probability"] == pytest.approx(xcrossnet_rec.load(run).predict([raw])[0])
    gap = logit(row["probability"]) - logit(row["typical"])
    assert sum(one["effect"] for one in row["effects"]) == pytest.approx(gap, abs=1e-4)


def test_an_additive_model_has_no_interactions(study, tmp_path):
    trial = next(one for one in study[1]["trials"] if one["candidate"] == "lr")
    found = explain(shutil.copytree(study[0] / trial["folder"], tmp_path / "run"))
    assert np.max(found["interactions"]["strengths"]) < 1e-5
    assert found["importance"][0]["column"] == MATH
    assert "attention" not in found


def test_fcn_gives_each_layers_weights_by_pair(shop, tmp_path):
    fcn = {"name": "fcn", "ecn_layers": 1, "lcn_layers": 2}
    xcrossnet_rec.train(shop, tmp_path, {"model": fcn, "train.max_steps": 2}, quiet=True)
    layers = explain(tmp_path)["layers"]
    assert [layer["name"] for layer in layers] == ["ECN layer 1", "LCN layer 1", "LCN layer 2"]
    assert layers[0]["fields"] == [SCRIPT, "size", "noise"]
    assert np.shape(layers[0]["weights"]) == (3, 3)
    assert "LCN layer 2" in (tmp_path / "report.html").read_text()


def test_the_expanded_polynomial_is_what_the_cross_layers_compute():
    weight, bias, readout, (dense,) = np.split(
        np.random.default_rng(0).normal(size=(11, 4)), [3, 6, 10]
    )
    cross = DenseCross(4, 3).double()
    cross.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    expected = (cross(torch.tensor(dense)[None]).values()[0].detach().numpy() * readout).sum()
    polynomial = expand(weight, bias, readout, np.ones(4))
    found = sum(value * prod(dense[at] for at in term) for term, value in polynomial.items())
    assert found == pytest.approx(expected)


def test_every_kind_of_column_is_put_back_into_words(tmp_path):
    lines = [
        f"{n % 2},{n if n % 4 else ''},x|y,2024-03-0{1 + n % 5} 07:30,u{n % 3}" for n in range(100)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["label,n,tags,at,user", *lines]))
    columns = {
        "n": "number",
        "bucket": {"kind": "number", "source": "n", "scale": "none", "buckets": "fcn"},
        "tags": "list",
        "at": "timestamp",
        "user": "category",
    }
    data = {"train": str(tmp_path / "rows.csv"), "cache": str(tmp_path), "columns": columns}
    data["min_count"] = 2
    encoder = Encoder.load(xcrossnet_rec.prepare(load_config({"data": data})).encoder_path)
    at = ["2024-03-02 07:30", None]
    rows = encoder.encode({"n": [40, None], "tags": ["y|z", ""], "at": at, "user": ["u1", "new"]})
    first, second = (
        {one.name: describe_cell(encoder, one, rows.cut(n, n + 1)) for one in columns_of(encoder)}
        for n in (0, 1)
    )
    assert first == {
        "n": "40",
        "bucket": "from 36.802, below 42.168",  # floor(ln(x)^2) = 13
        "tags": "y, (rare or unseen)",
        "at": "07:00, Saturday, weekend",
        "user": "u1",
    }
    assert (second["n"], second["user"]) == ("(missing)", "(rare or unseen)")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"row": 300}, "0 to 299"), ({"row": -1}, "counts from 0"), ({"rows": 10**9}, "takes 2 to")],
)
def test_mistakes_are_refused(explained, options, message):
    with pytest.raises(UserError, match=message):
        explain(explained[0], **options)
