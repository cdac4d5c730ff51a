"""Tests for `make test-lowest`, where neither torch nor this package is installed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import xcrossnet_rec as xc
from tests.serving.running import running_server
from xcrossnet_rec.mlflow_model import save_model
from xcrossnet_rec.runs.tracking import import_mlflow

BUNDLE = Path(__file__).parent / "formats/project-v2/bundle"
ROWS = json.loads((BUNDLE / "example.json").read_text())["rows"]


@pytest.fixture(scope="module")
def expected():
    return xc.load(BUNDLE).predict(ROWS).tolist()


def test_the_commands_go_from_a_raw_file_to_prepared_data(tmp_path):
    rows, config = tmp_path / "clicks.tsv", tmp_path / "config.yaml"
    for words in (
        ["--help"],
        ["synth", "--rows=500", f"--out={rows}"],
        ["init", rows, "--label=0", f"--out={config}", f"data.cache={tmp_path}"],
        ["prepare", config],
        ["evaluate", BUNDLE, BUNDLE.with_name("new.csv")],
    ):
        subprocess.run([sys.executable, "-m", "xcrossnet_rec", *words], check=True)


def test_two_workers_answer_each_route(expected):
    with running_server(BUNDLE, "--workers=2") as server:
        get, post = server.client.get, server.client.post
        assert post("/predict", json={"rows": ROWS}).json()["probabilities"] == expected
        assert post("/rank", json={"candidates": ROWS}).json()["ranked"][0]["score"] > 0
        assert post("/predict", json={"rows": [{}]}).status_code == 422
        (tensors,) = get("/openapi.json").json()["components"]["schemas"]["InferRequest"][
            "examples"
        ]
        post("/v2/models/xcrossnet/infer", json=tensors).raise_for_status()
        for path in ("/docs", "/docs/assets/swagger-ui.css", "/v2/models/xcrossnet"):
            get(path).raise_for_status()
        assert server.metric("xcrossnet_rows_total") == 3
    assert server.process.returncode == 0


def test_mlflow_keeps_a_store_in_sqlite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    client = import_mlflow().MlflowClient("sqlite:///mlflow.db")
    assert client.create_run(client.create_experiment("lowest")).info.status == "RUNNING"


def test_an_mlflow_model_loads_without_this_package(expected, tmp_path):
    save_model(BUNDLE, str(tmp_path))
    code = f"""
import importlib.util, mlflow, pandas
assert not importlib.util.find_spec("xcrossnet_rec")
print(mlflow.pyfunc.load_model(".").predict(pandas.DataFrame({ROWS})).probability.tolist())
"""
    printed = subprocess.check_output([sys.executable, "-I", "-c", code], cwd=tmp_path)
    assert json.loads(printed) == pytest.approx(expected)
