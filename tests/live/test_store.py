"""Both stores: what they keep, for how long, and what `forget` leaves in their files."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.live.conftest import KNOWN, LOG
from tests.live.market import DAY, assert_same_state, cell
from tests.live.redis_server import RedisServer
from tests.serving.running import wait_until
from xcrossnet_rec import UserError
from xcrossnet_rec.bundle.events import OWN_ID
from xcrossnet_rec.data.derive.state import LAST_EVENTS
from xcrossnet_rec.data.forgotten import Forgotten, id_hashes
from xcrossnet_rec.live import follower, view
from xcrossnet_rec.live.follower import LiveModel
from xcrossnet_rec.live.forgetting import forget_in_store
from xcrossnet_rec.live.locations import open_store
from xcrossnet_rec.live.sqlite_store import SqliteStore
from xcrossnet_rec.live.store import EVENTS, Entry, StoreDown

NEW = LOG[KNOWN:]


def test_writers_that_race_store_each_event_once(early, location):
    workers = [LiveModel(early, open_store(location)) for _ in range(4)]

    def post(live):
        return sum(live.post_events(NEW[at : at + 20]).stored for at in range(0, len(NEW), 20))

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(post, workers)) == len(NEW)
    alone = LiveModel(early, SqliteStore(None))
    alone.post_events(NEW)
    assert_same_state(workers[0].current, alone.current)


def test_a_repeat_is_known_in_any_spelling_and_may_be_kept_from_correcting(early, store):
    live, event = LiveModel(early, store), NEW[-1] | {"user": "u1", "item": 3, "label": 1}
    assert live.post_events([event, event]) == (1, 1, 0, 0)
    rate, shown = (cell(live.current, name, item=3) for name in ("rate", "shown"))
    live.post_events([{key.upper(): str(x) if x else x for key, x in reversed(event.items())}])
    assert live.post_events([event | {"label": 0}], replace=False).repeats == 1
    assert (cell(live.current, "rate", item=3), cell(live.current, "shown", item=3)) == (
        rate,
        shown,
    )


def test_reactions_to_one_impression_never_take_each_other_back(early, store):
    live, other = LiveModel(early, store), LiveModel(early, SqliteStore(None))
    shown = NEW[0] | {"user": "u1", "label": 0, "returned": 0, OWN_ID: "page/1"}
    live.post_events([shown], replace=False)
    live.post_events([shown | {"label": "true"}, shown])
    live.post_events([shown | {"returned": 1}, NEW[-1]])
    other.post_events([shown | {"label": 1, "returned": 1}, NEW[-1]])
    assert_same_state(live.current, other.current)


def test_the_oldest_events_go_when_it_is_full_or_the_bundle_has_long_held_them(
    early, store, monkeypatch
):
    live = LiveModel(early, store)
    live.post_events(LOG[KNOWN - 10 : KNOWN + 30])
    assert live.trim(100) == 0 and len(store.read(EVENTS, 0)) == 40
    monkeypatch.setattr(follower, "RETENTION", 0)
    assert live.trim(100) == 0 and len(store.read(EVENTS, 0)) == 30
    live.post_events([NEW[0] | {"label": 1 - NEW[0]["label"]}])
    assert live.trim(21) == 10
    # The correction stands for its event, which a new reader has nothing to take back of.
    other = LiveModel(early, SqliteStore(None))
    other.post_events([*NEW[10:30], NEW[0] | {"label": 1 - NEW[0]["label"]}])
    assert_same_state(LiveModel(early, store).current, other.current)


def test_forgotten_ids_leave_the_files_and_are_not_stored_again(early, location, redis_server):
    store, secret = open_store(location), [x | {"user": "Ms Private"} for x in NEW[:20]]
    live, other = LiveModel(early, store), LiveModel(early, SqliteStore(None))
    live.post_events(secret + NEW[20:])
    live.post_events([secret[0] | {"label": 1 - secret[0]["label"]}])
    folder = redis_server.folder if "://" in location else Path(location)

    def is_on_disk():
        return any(b"Private" in x.read_bytes() for x in folder.rglob("*") if x.is_file())

    assert is_on_disk()
    forgotten = Forgotten({"USER": id_hashes(["Ms Private"]).ravel()})
    assert forget_in_store(open_store(location), forgotten) == 21
    assert live.post_events(secret[:3] + NEW[-1:]) == (0, 1, 3, 0)
    if "://" in location:
        wait_until(lambda: not redis_server.client.info()["aof_rewrite_in_progress"])
        wait_until(lambda: len(list(folder.rglob("*.aof"))) == 1)
    assert not is_on_disk()
    other.post_events(NEW[20:])
    assert_same_state(live.current, other.current)


def test_another_bundle_is_spared_what_it_holds_and_the_items(early, whole, monkeypatch):
    monkeypatch.setattr(view, "_MARKED_EVERY", 10)
    monkeypatch.delitem(whole.reader.side_tables, LAST_EVENTS)  # so its own end is the border
    live, asked = LiveModel(early, store := SqliteStore(None)), []
    live.post_items([{"item": 3, "price": 1}])
    later = [row | {"time": row["time"] + 9 * DAY} for row in NEW[:5]]
    for rows in (NEW[:30], NEW[30:], later):
        live.post_events(rows)
    read = store.read
    monkeypatch.setattr(store, "read", lambda *place: asked.append(place) or read(*place))
    live.move_to(whole)
    assert asked == [(EVENTS, len(NEW))]
    assert_same_state(live.current, LiveModel(whole, store).current)
    assert live.current.reader.parse({"item": [3], "user": [None]}, "{}").columns["price"] == 1


def test_a_request_does_not_wait_long_for_a_model_that_is_behind(early, store, monkeypatch):
    (writer := LiveModel(early, store)).post_events(NEW)
    monkeypatch.setattr(follower, "_LONGEST_WAIT", 0)
    live = LiveModel(early, store)
    assert live.current.staleness == "behind"
    live.catch_up()
    assert live.current.staleness is None
    assert_same_state(live.current, writer.current)


def test_stored_events_that_another_model_cannot_read_are_passed_over(early, store):
    live = LiveModel(early, store)
    live.post_events(NEW[:10])
    head, entry = store.head(), store.read(EVENTS, 0)[0]
    bodies = [b'{"time":"soon"}', b'{"user":[1]}', b'{"label":7}', b'{"USER":1,"User":2}', b"{}"]
    odd = [Entry(at, entry.moment, body) for at, body in enumerate(bodies)]
    store.append(EVENTS, odd, entry.received, head.epoch, True)
    live.post_events(NEW[10:])
    other = LiveModel(early, SqliteStore(None))
    other.post_events(NEW)
    assert_same_state(LiveModel(early, store).current, other.current)


def test_a_damaged_or_later_file_is_named_and_left_alone(early, tmp_path):
    LiveModel(early, SqliteStore(tmp_path)).post_events(NEW)
    with sqlite3.connect(tmp_path / "store.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreDown, match="later release"):
        SqliteStore(tmp_path).head()
    (bad := tmp_path / "bad").mkdir()
    (bad / "store.sqlite").write_bytes(b"no database" * 100)
    live = LiveModel(early, SqliteStore(bad))
    assert live.current.staleness == "degraded"
    with pytest.raises(StoreDown, match="not a database"):
        live.post_events(NEW)
    (bad / "store.sqlite").unlink()
    assert live.post_events(NEW).stored == len(NEW) and live.current.staleness is None


def test_redis_that_may_lose_events_is_warned_of_and_followed_when_it_does(early, tmp_path):
    with RedisServer(tmp_path, ("--requirepass", "hunter2")) as server:
        store = open_store(server.url.replace("//", "//:hunter2@"))
        (warning,) = store.warnings()
        assert "`appendonly yes` and `appendfsync always`" in warning and "hunter2" not in warning
        live, other = LiveModel(early, store), LiveModel(early, SqliteStore(None))
        live.post_events(NEW[:10])
        store._patient.save()
        live.post_events(NEW[10:40])
        server.kill()
        assert live.current.staleness == "degraded"
        server.start()
        live.post_events(NEW[40:50])
        other.post_events(NEW[:10] + NEW[40:50])
        assert_same_state(live.current, other.current)


@pytest.mark.parametrize("url", ["http://127.0.0.1/0", "redis://:hunter2@127.0.0.1:port"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(UserError, match="redis://") as refusal:
        open_store(url)
    assert "hunter2" not in str(refusal.value)
