"""What varies has one owner, so adding to it touches nothing else."""

import ast

import pytest

from tests.columns.words import Words
from tests.conftest import ROOT
from tests.data.logs import save
from xcrossnet_rec import UserError, export_bundle, load, train
from xcrossnet_rec.columns.registry import KINDS

PACKAGE = ROOT / "xcrossnet_rec"


def test_a_kind_from_one_file_trains_exports_and_scores(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "words", Words)
    rows = [{"label": int(at % 7 > 2), "title": "w " * (at % 7) + str(at)} for at in range(300)]
    data = {"train": save(tmp_path / "rows.csv", rows), "cache": tmp_path / "cache"}
    config = {
        "data": data | {"columns": {"title": {"kind": "words", "most": 4, "trusted": True}}},
        "model": {"name": "lr"},
        "train": {"epochs": 5, "batch_size": 32, "table_lr": 1, "monitor": "logloss", "threads": 1},
    }
    assert train(config, tmp_path / "run", quiet=True)["test"]["auc"] == 1
    (limit,) = export_bundle(tmp_path / "run", tmp_path / "bundle").graph_limits
    assert "no model.onnx: 'title'" in limit and not (tmp_path / "bundle/model.onnx").exists()
    with pytest.raises(UserError, match=r"--triton needs model\.onnx"):
        export_bundle(tmp_path / "bundle", tmp_path / "bundle", triton=tmp_path / "triton")
    new = [{"title": "quite short"}, {"title": "a title that is rather long"}]
    short, long = load(tmp_path / "bundle").predict(new)
    assert short < 0.2 and long > 0.8
    assert load(tmp_path / "run").predict(new) == pytest.approx([short, long], abs=1e-6)


def comparisons(outside):
    """Each place that compares or checks a type, with the texts and class names that it uses."""
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).as_posix().startswith(outside):
            continue
        tree = ast.parse(path.read_text())
        ours = {
            name.asname or name.name
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.module.startswith("xcrossnet_rec")
            for name in node.names
        }
        for node in ast.walk(tree):
            is_type_check = getattr(getattr(node, "func", None), "id", "") == "isinstance"
            if is_type_check or isinstance(node, ast.Compare | ast.MatchValue):
                parts = list(ast.walk(node))
                texts = {part.value for part in parts if isinstance(part, ast.Constant)}
                names = {part.id for part in parts if isinstance(part, ast.Name)} & ours
                if "jsonl" in texts or getattr(getattr(node, "left", None), "attr", "") == "type":
                    texts.discard("text")  # which is a type of file as well as a kind of column
                yield f"{path.relative_to(PACKAGE)}:{node.lineno}", texts | names


def test_nothing_outside_columns_asks_for_a_kind():
    kinds = {*KINDS, *(kind.__name__ for kind in KINDS.values())}
    assert [place for place, used in comparisons(outside="columns/") if used & kinds] == []


def test_nothing_asks_whether_the_model_is_gbdt():
    assert [place for place, used in comparisons(outside=()) if used & {"gbdt", "GBDT"}] == []
