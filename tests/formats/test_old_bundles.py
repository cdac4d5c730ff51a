"""Bundles that hold no encoder can still be changed and served, with no torch and no `onnx`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import xcrossnet_rec as xc
from tests.formats.make_samples import ranked, scores
from tests.formats.test_projects import EXPECTED, open_project
from tests.serving.running import running_server, wait_until
from xcrossnet_rec.data.forgotten import id_hashes


def without_torch(statement):
    script = "import sys; sys.modules.update(torch=None, onnx=None); import xcrossnet_rec as xc; "
    subprocess.run([sys.executable, "-c", script + statement], check=True)


@pytest.mark.parametrize("project", EXPECTED)
def test_it_takes_a_catalogue_while_served_and_is_rolled_back(project, tmp_path, monkeypatch):
    open_project(project, tmp_path, monkeypatch)
    (row,) = json.loads(Path("serving/example.json").read_text())["rows"]
    expected = xc.load("serving").predict([row | {"price": 77, "city": "oslo"}])[0]  # its serve_as
    pd.DataFrame({"item": [row["item"]], "price": [77]}).to_csv("new-items.csv", index=False)
    context = {name: cell for name, cell in row.items() if name not in ("item", "price")}
    with running_server("serving") as server:
        first = server.version()
        without_torch("xc.export_bundle('serving', 'serving', items='new-items.csv', key='item')")
        wait_until(lambda: server.version() != first)
        body = {"context": context, "candidates": ["unheard of", row["item"]]}
        answer = server.client.post("/rank", json=body).raise_for_status().json()
        scores = {one["index"]: one["score"] for one in answer["ranked"]}
        assert answer["unknown"] == [0] and scores[1] == pytest.approx(expected, abs=1e-6)
        xc.roll_back("serving")
        wait_until(lambda: server.version() == first)


def test_it_forgets_a_user(tmp_path, monkeypatch):
    before = open_project("project-v2", tmp_path, monkeypatch)["ranked"]["bundle"]
    users = pd.read_csv("users.csv", dtype=str)["user"].tolist()
    without_torch(f"assert xc.forget('bundle', 'user', {users!r})")
    assert ranked("bundle") != pytest.approx(before, abs=1e-6)
    assert not xc.forget("bundle", "user", users)


def test_its_previous_bundle_and_its_days_enter_the_ledger(tmp_path, monkeypatch):
    before = open_project("project-v2", tmp_path, monkeypatch)["scores"]
    shutil.copytree("bundle", "serving.previous")
    shutil.copytree("bundle", ".serving.staged")  # as a killed job left it
    assert [one.is_serving for one in xc.versions("serving")] == [False, True]
    assert not list(Path().glob("*serving.[ps]*"))
    xc.roll_back("serving")
    assert scores("serving") == pytest.approx(before["bundle"], abs=1e-6)

    xc.forget("serving", "user", ["u3"])
    key = id_hashes(["u3"])[0, 0].tobytes()
    files = [x for name in ("days", "serving", "serving.ledger") for x in Path(name).rglob("*.*")]
    assert not [path for path in files if path.is_file() and key in path.read_bytes()]
    assert any(key in path.read_bytes() for path in Path("bundle").iterdir())
