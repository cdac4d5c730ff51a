"""Pages over HTTP, and for a file of users."""

import csv

import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.serving.running import running_server
from tests.serving.shop import write_csv
from xcrossnet_rec import UserError, load, recommend
from xcrossnet_rec.cli import app

USER = {"reader": "r5"}
RULES = {"filter": {"in_stock": 1}, "exclude": [1], "max_per": {"author": 1}}


@pytest.fixture(scope="module")
def server(books_bundle):
    with running_server(books_bundle) as server:
        yield server


def test_the_routes_give_pythons_pages_and_count_them(server, books_bundle):
    model, post = load(books_bundle), server.client.post
    answers = [
        post("/recommend", json={"context": USER, "top_k": 4} | RULES),
        post("/recommend", json={}),
        post("/similar", json={"item": "3", "filter": {"book": [11, 15]}}),
    ]
    pages = [model.recommend(USER, 4, **RULES), model.recommend({})]
    pages.append(model.similar(3, filter={"book": [11, 15]}))
    assert [answer.json()["items"] for answer in answers] == pages
    assert len({answer.json()["request_id"] for answer in answers}) == 3
    assert all(answer.headers["X-Bundle-Id"] for answer in answers)
    assert server.metric("xcrossnet_recommended_items_total", source="popular") == 10
    assert server.metric("xcrossnet_recommended_items_total") == 16
    assert server.metric("xcrossnet_short_pages_total") == 1
    assert server.metric("xcrossnet_request_seconds_count", route="/recommend", status="200") == 2
    ranked = post("/rank", json={"context": USER, "candidates": [3, "x"]}).json()
    assert ranked == {"ranked": model.rank(USER, [3, "x"]), "unknown": [1]}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/recommend", {"top_k": 1001}, 400, "top_k"),
        ("/recommend", {"user": "r5"}, 400, "user"),
        ("/recommend", [], 400, "JSON object"),
        ("/recommend", {"exclude": [0] * 10_001}, 413, "limit is 10,000"),
        ("/recommend", {"filter": {"colour": "red"}}, 422, "'colour'"),
        ("/recommend", {"context": {"user": "r5"}}, 422, "'reader'"),
        ("/similar", {}, 400, "item"),
        ("/similar", {"item": {"id": 3}}, 422, "item must be one text or number"),
        ("/predict", {"rows": [USER]}, 422, "is a recommender"),
        ("/v2/models/xcrossnet/infer", {"inputs": []}, 404, "/recommend"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, route, body, status, message):
    answer = server.client.post(route, json=body)
    assert (answer.status_code, message in answer.json()["error"]) == (status, True)


def test_the_documents_examples_and_the_bundles_own_work(server, books_bundle):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    for route in ("recommend", "similar"):
        (example,) = schemas[f"{route.title()}Request"]["examples"]
        assert len(server.client.post(f"/{route}", json=example).json()["items"]) == 10
    example = (books_bundle / "example.json").read_bytes()
    assert server.client.post("/recommend", content=example).status_code == 200


def test_the_command_writes_each_users_page(books_bundle, tmp_path):
    readers = [{"Reader": name, "note": "=1+1"} for name in ("r5", "a stranger", "r6", "r5")]
    users, out = write_csv(tmp_path / "users.csv", readers), tmp_path / "pages.csv"
    users.write_text(users.read_text() + ",\n")
    rules = ["--filter", '{"in_stock": 1}', "--exclude=1", "--max-per=author=1", "--top-k=3"]
    arguments = ["recommend", str(books_bundle), str(users), f"--out={out}", "--keep=note"]
    result = CliRunner().invoke(app, [*arguments, *rules], catch_exceptions=False)
    assert "Wrote 12 recommendations" in result.output
    model = load(books_bundle)
    assert list(csv.reader(out.read_text().splitlines())) == [
        ["reader", "note", "rank", "item", "score", "source"],
        *(
            [row["Reader"], "'=1+1", str(rank), *map(str, one.values())]
            for row in readers
            for rank, one in enumerate(model.recommend({"reader": row["Reader"]}, 3, **RULES), 1)
        ),
    ]
    assert CliRunner().invoke(app, [*arguments, "--max-per=author"]).exit_code == 2


def test_a_frame_of_contexts_gives_a_frame(both_bundle):
    users = pd.DataFrame({"reader": ["r5", None], "device": ["x", "y"], "book": [1, 2]})
    pages = recommend(both_bundle, users, top_k=2)
    expected = [
        load(both_bundle).recommend({"reader": x, "device": y}, 2)
        for x, y in (("r5", "x"), (None, "y"))
    ]
    assert pages[["item", "score", "source"]].to_dict("records") == expected[0] + expected[1]
    assert list(recommend(both_bundle, users[:0]).columns) == list(pages.columns)


def test_a_bad_file_of_users_is_refused_and_writes_nothing(both_bundle, tmp_path):
    users, out = tmp_path / "users.csv", tmp_path / "pages.csv"
    for text, message in [
        ("", "is empty"),
        ("user,device\nr5,x\n", "no column 'reader'"),
        ("reader\nr5\n", "The ranker reads 'device'"),
        ("reader,device,book_histroy\nr5,x,1\n", "no column 'book_history'"),
        ("reader,device,time\nr5,x,\nr6,x,soon\n", "line 3.*'soon' is not a time"),
    ]:
        users.write_text(text)
        with pytest.raises(UserError, match=message):
            recommend(both_bundle, users, out)
    assert not out.exists()
    with pytest.raises(UserError, match="is an input"):
        recommend(both_bundle, users, users)
