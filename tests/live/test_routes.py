"""`/events` and `/items` on real servers."""

import shutil

import pytest
from starlette.requests import Request

from tests.live.conftest import KNOWN, LOG
from tests.live.market import bare, market_config, prepared_cells, replay
from tests.live.redis_server import RedisServer
from tests.live.test_observing import EVENT, NEW, USER, scores
from tests.serving.running import running_server, wait_until
from xcrossnet_rec import export_bundle, forget, load, roll_back
from xcrossnet_rec.serving.messages import Refusal
from xcrossnet_rec.serving.settings import ServerSettings
from xcrossnet_rec.serving.writing import require_writer


def post(server, route, **body):
    answer = server.client.post(f"/{route}", json=body, headers={"Connection": "close"})
    assert answer.status_code == 200, answer.text
    return answer.json()


def served(server):
    ranked = post(server, "rank", context=USER, candidates=list(range(8)))["ranked"]
    return pytest.approx([one["score"] for one in sorted(ranked, key=lambda one: one["index"])])


def knowing(bundle, events):
    (model := load(bundle)).observe(events)
    return scores(model)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    return prepared_cells(market_config(tmp_path_factory.mktemp("cells"), LOG, "10m"))


def replay_through(server, bundle, cells):
    """Post the whole log, and hold each answer against that for `prepare`'s features."""
    frozen = load(bundle)
    for at in replay(LOG, KNOWN, 600, lambda rows: post(server, "events", events=rows)):
        if at[-1] < len(cells):
            found = post(server, "predict", rows=[bare(LOG[x]) for x in at])
            wanted = frozen.predict([bare(LOG[x]) | cells[x] for x in at])
            assert found == {**found, "probabilities": pytest.approx(wanted.tolist(), abs=1e-5)}
    assert post(server, "events", events=NEW)["repeats"] > len(NEW) - 8


def test_workers_share_events_through_a_kill_a_swap_a_rollback_and_forget(bundle, cells, tmp_path):
    with running_server(bundle, "--workers=2") as server:
        assert "has had no events yet" in server.log()
        assert not bundle.with_name("bundle.live").exists()
        replay_through(server, bundle, cells)
        post(server, "items", items=[{"item": 4, "withdrawn": True}])
        server.process.kill()
    wanted = knowing(bundle, NEW)
    with running_server(bundle, "--max-rows=100") as server:
        assert served(server) == wanted and "no events" not in server.log()
        first = server.version()
        (tmp_path / "items.csv").write_text("item\n" + "\n".join("01234567"))
        export_bundle(bundle, bundle, items=tmp_path / "items.csv", key="item")
        wait_until(lambda: server.version() != first)
        assert served(server) == wanted
        roll_back(bundle)
        wait_until(lambda: server.version() == first)
        assert served(server) == wanted
        page = post(server, "recommend", context=USER, drop_seen=False)["items"]
        assert {one["item"] for one in page} == set(range(8)) - {4}

        for status, events in {413: NEW * 2, 422: [EVENT, EVENT | {"spent": "x"}]}.items():
            assert server.client.post("/events", json={"events": events}).status_code == status
        page = {"Origin": "https://shop.example"}
        assert (
            server.client.post("/events", json={"events": [EVENT]}, headers=page).status_code == 403
        )
        assert served(server) == wanted

        forget(bundle, "user", ["u1"])
        wait_until(lambda: server.version() != first)
        assert post(server, "events", events=[EVENT])["forgotten"] == 1
        assert served(server) == knowing(bundle, [x for x in NEW if x["user"] != "u1"])


def test_while_redis_is_down_answers_are_marked_and_events_refused(bundle, cells, tmp_path):
    other = shutil.copytree(bundle, tmp_path / "elsewhere/bundle")
    with (
        RedisServer(tmp_path / "redis") as redis,
        running_server(bundle, f"--store={redis.url}") as server,
        running_server(other, f"--store={redis.url}") as second,
    ):
        replay_through(server, bundle, cells)
        assert served(second) == knowing(bundle, NEW) and "can lose" not in server.log()
        redis.kill()
        answer = server.client.post("/rank", json={"context": USER, "candidates": [1]})
        assert answer.headers["X-Live-State"] == "degraded" and answer.json()["degraded"]
        assert served(server) == scores(load(bundle))
        assert server.metric("xcrossnet_stale_answers_total", cause="degraded") == 2
        assert server.metric("xcrossnet_events_total", outcome="stored") == len(NEW)
        for route, rows in {"events": [EVENT], "items": [{"item": 1}]}.items():
            refused = server.client.post(f"/{route}", json={route: rows})
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        redis.start()
        wait_until(lambda: "degraded" not in post(server, "rank", context=USER, candidates=[1]))
        assert served(server) == knowing(bundle, NEW)

        post(second, "events", events=[EVENT | {"user": "only posted"}])
        assert forget(bundle, "user", ["only posted"]) == 1  # it finds the store by itself
        assert post(second, "events", events=[EVENT | {"user": "only posted"}])["forgotten"] == 1


@pytest.mark.parametrize(
    ("listens", "token", "headers", "status"),
    [
        ("127.0.0.1", None, {}, None),
        ("::1", None, {"host": "[::1]:8000"}, None),
        ("localhost", None, {"host": "localhost:80", "origin": "http://localhost:80"}, None),
        ("0.0.0.0", "secret", {"host": "rec.example", "x-forwarded-for": "192.0.2.1"}, None),
        ("0.0.0.0", None, {}, 403),
        ("127.0.0.1", None, {"origin": "https://shop.example"}, 403),
        ("127.0.0.1", None, {"origin": "http://127.0.0.1:3000"}, 403),
        ("127.0.0.1", None, {"origin": "null"}, 403),
        ("127.0.0.1", None, {"sec-fetch-site": "cross-site"}, 403),
        ("127.0.0.1", "secret", {"origin": "https://shop.example"}, 403),
        ("127.0.0.1", None, {"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ("127.0.0.1", None, {"host": "127.0.0.1.example:8000"}, 403),
        ("127.0.0.1", None, {"x-forwarded-for": "192.0.2.1"}, 403),
        ("127.0.0.1", None, {"content-type": "Text/Plain; charset=UTF-8"}, 415),
    ],
)
def test_who_may_write(listens, token, headers, status):
    pairs = [(k.encode(), x.encode()) for k, x in ({"host": "127.0.0.1:8000"} | headers).items()]
    request, found = Request({"type": "http", "headers": pairs}), None
    try:
        require_writer(request, ServerSettings.model_construct(host=listens, token=token))
    except Refusal as refusal:
        found = refusal.status
    assert found == status
