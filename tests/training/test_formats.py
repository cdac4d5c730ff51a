"""A run of each released format still scores as it did, and still resumes."""

import shutil

import pandas as pd
import pytest

from tests.conftest import ROOT
from xcrossnet_rec import predict, train


@pytest.mark.parametrize("sample", sorted(ROOT.glob("tests/formats/run-v*")), ids=lambda p: p.name)
def test_a_stored_run_scores_and_resumes(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(sample, tmp_path / "sample"))
    predict("run", "rows.csv", "now.csv")
    then, now = (pd.read_csv(name).probability for name in ("probabilities.csv", "now.csv"))
    assert now.tolist() == pytest.approx(then.tolist(), abs=1e-6)
    assert train("run/config.yaml", "run", ["train.max_steps=6"])["steps"] == 6
    assert "Resuming from step 4" in capsys.readouterr().err
