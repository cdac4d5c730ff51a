"""A key that nearly matches an absent column is refused, and other extra keys are not."""

import json
import random
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

from tests.serving.running import running_server
from tests.serving.shop import write_csv
from xcrossnet_rec import UserError, export_bundle, load, predict, train
from xcrossnet_rec.bundle.spelling import Spelling

WHO = {"user": "u1", "when": 1_800_000_000, "device": {"model": "m1"}}
ROW = WHO | {"video_id": 3}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`slots` in the log and `authors` in the join are not read, and resemble columns that are."""
    folder, draw = tmp_path_factory.mktemp("spelling"), random.Random(0)
    with (folder / "log.jsonl").open("w") as log:
        for at in range(300):
            row = {"user": f"u{at % 7}", "video_id": at % 11, "device": {"model": f"m{at % 2}"}}
            row |= {"when": 1_700_000_000 + at, "slot": at % 3, "label": draw.randrange(2)}
            print(json.dumps(row | ({"slots": 3} if at == 200 else {})), file=log)
    videos = ({"video_id": at, "author": at % 4, "authors": 1} for at in range(11))
    columns = dict.fromkeys(["user", "video_id", "author", "device.model"], "category")
    history = {"target": "video_id", "from_log": {"by": "user", "item": "video_id"}}
    columns |= {"video_id_history": {"kind": "sequence", **history}}
    columns |= {"slot": {"kind": "category", "serve_as": 0}, "when": "timestamp"}
    data = {"train": folder / "log.jsonl", "cache": folder / "cache", "columns": columns}
    data |= {"joins": [{"files": write_csv(folder / "videos.csv", videos), "key": "video_id"}]}
    data |= {"split": {"by": "time", "time": "when"}}
    model, training = {"name": "lr"}, {"epochs": 1, "device": "cpu", "threads": 1}
    train({"data": data, "model": model, "train": training}, folder / "run", quiet=True)
    return folder / "run"


@pytest.fixture(scope="module")
def bundle(run):
    return export_bundle(run, run.parent / "bundle").path


def ways(model, extra):
    """Each way to send the extra keys."""
    return [
        lambda: model.predict([ROW, ROW | extra])[1],
        lambda: model.predict([{"video_id": 3}], WHO | extra)[0],
        lambda: model.predict(pd.DataFrame([ROW | extra]))[0],
        lambda: model.predict(pl.DataFrame([{"video_id": 3}]), WHO | extra)[0],
        lambda: model.rank(WHO | extra, [3])[0]["score"],
        lambda: model.rank(WHO, [{"video_id": 3} | extra])[0]["score"],
        lambda: model.rank({}, pl.DataFrame([ROW | extra]))[0]["score"],
    ]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"video_id_histroy": [1]}, "'video_id_histroy' and no column 'video_id_history'"),
        ({"auhtor": 1}, "'auhtor' and no column 'author'"),
        ({"solt": 1}, "'solt' and no column 'slot'"),
        ({"device": {"modle": "m1"}}, "'device.modle' and no column 'device.model'"),
    ],
)
def test_a_misspelt_column_is_refused(run, bundle, extra, message):
    for model in (load(run), load(bundle)):
        for at, ask in enumerate(ways(model, extra)):
            if not (at == 5 and "device" in extra):  # there the context has the column
                with pytest.raises(UserError, match=message):
                    ask()


@pytest.mark.parametrize(
    "extra",
    [{"request_id": "r", "label": 1}, {"slots": 3}, {"Authors": 1}, {"users": 2, "video_ids": 5}],
)
def test_other_keys_the_logs_columns_and_keys_beside_their_column_are_ignored(bundle, extra):
    model = load(bundle)
    assert [ask() for ask in ways(model, extra)] == [ask() for ask in ways(model, {})]


def test_the_present_time_does_not_stand_in_for_a_misspelt_one(bundle):
    context = {"user": "u1", "device.model": "m1"}
    with pytest.raises(UserError, match="'wehn' and no column 'when'"):
        load(bundle).rank(context, [{"video_id": 3, "wehn": 1_800_000_000}])


def test_a_file_is_refused_unless_the_column_is_kept(bundle, tmp_path):
    rows = [{"user": "u1", "device.model": "m1", "video_id": 3, "autor": 1, "when": 1_800_000_000}]
    file = write_csv(tmp_path / "rows.csv", rows)
    with pytest.raises(UserError, match="'autor' and no column 'author'"):
        predict(bundle, file)
    assert len(predict(bundle, file, keep="autor")) == 1


def test_the_server_refuses_with_the_place(bundle):
    slip = {"video_id_histroy": [1]}
    with running_server(bundle) as server:
        for path, body, place in (
            ("/predict", {"rows": [ROW, ROW | slip]}, "rows[1]"),
            ("/rank", {"context": WHO | slip, "candidates": [3]}, "The context"),
            ("/rank", {"candidates": [ROW | slip]}, "candidates[0]"),
        ):
            answer = server.client.post(path, json=body)
            assert answer.status_code == 422
            assert answer.json()["error"].startswith(f"{place} has 'video_id_histroy'")


def test_a_bundle_that_does_not_know_its_logs_columns_refuses_no_key():
    bundle = Path(__file__).parent.parent / "formats/project-v2/bundle"
    (row,) = json.loads((bundle / "example.json").read_text())["rows"]
    model = load(bundle)
    needed = {name: row[name] for name in model.columns}
    alike = {f"{name}s": 1 for name in row.keys() - needed.keys()}
    assert alike and model.predict([needed | alike]) == model.predict([needed])


def test_what_counts_as_a_slip():
    spelling = Spelling(["video_id_history", "age", "upload_type", "feat_1", "user.city", "x"], [])
    slips = ["videoIdHistory", "video_history", "video_id_hist", "vidoe_id_histroy", "ages", "gae"]
    slips += ["upload-type", "faet_1", "feat1", "user_city", "usr"]
    others = ["page", "upload_time", "feat_2", "feat_11", "y", "author_id_history", "user_agent"]
    assert list(spelling.suspects(slips + others)) == slips
