"""The main job from the command line, as a newcomer runs it."""

import json
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from xcrossnet_rec import evaluate, predict


def test_the_demo_learns_the_planted_interactions_and_reports_exactly(tmp_path):
    command = [sys.executable, "-m", "xcrossnet_rec", "demo", "--out", "my demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout
    assert done.stdout.splitlines()[-1].strip().startswith("xcrossnet train ")
    assert "warn" not in done.stderr.lower()
    assert done.stderr.count("Training xcrossnet") == 1

    out = tmp_path / "my demo"
    reported = json.loads((out / "run/metrics.json").read_text())["test"]
    linear = next(line for line in done.stdout.splitlines() if line.startswith("logistic"))
    assert reported["auc"] > float(linear.split()[3]) + 0.05

    rows = out / "synthetic_test.tsv"
    predict(out / "run", rows, tmp_path / "p.csv", keep=["label"])
    scored = pd.read_csv(tmp_path / "p.csv")
    for metrics in (reported, evaluate(out / "run", rows)):
        assert metrics["rows"] == len(scored)
        for key, measure in {"auc": roc_auc_score, "logloss": log_loss}.items():
            assert metrics[key] == pytest.approx(
                measure(scored.label, scored.probability), abs=1e-6
            )
    bundled = pd.read_csv(out / "predictions.csv")
    assert (bundled.probability - scored.probability).abs().max() < 1e-5


def test_a_mistake_is_one_message_with_no_traceback(tmp_path):
    (tmp_path / "c.yaml").write_text("train: {epoch: 2}")
    command = [sys.executable, "-m", "xcrossnet_rec", "train", "c.yaml", "--out", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == "Error: train: unknown key 'epoch'. Did you mean 'epochs'?\n"
