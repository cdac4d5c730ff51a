"""Each feature's side, as `prepare` records it."""

from tests.data.logs import prepared_from, save
from xcrossnet_rec.data.layout import Layout

LOG = [
    {
        "label": at % 3 == 0,
        "user": f"u{at % 7}",
        "video": f"v{at % 11}",
        "device": "ab"[at % 2],
        "searched": [f"v{at % 5}"],
        "ages": [at % 4],
        "words": [f"w{at % 3}"],
        "time": 1_700_000_000 + 9000 * at,
    }
    for at in range(120)
]
USERS = [{"user": f"u{at}", "age": 20 + at} for at in range(7)]
VIDEOS = [{"video": f"v{at}", "maker": f"m{at % 3}"} for at in range(11)]
MAKERS = [{"maker": f"m{at}", "land": f"l{at % 2}"} for at in range(3)]
HISTORY = {"kind": "sequence", "target": "video"}
COLUMNS = {
    "who": ("context", {"kind": "category", "source": "user"}),
    "video": ("item", "category"),
    "device": ("both", "category"),
    "time": (None, "timestamp"),
    "age": ("context", "number"),
    "land": ("item", "category"),
    "searched": ("context", HISTORY),
    "ages": ("context", {"kind": "sequence", "beside": "searched"}),
    "words": ("both", "sequence"),
    "watched": ("context", HISTORY | {"from_log": {"by": "user", "item": "video"}}),
    "viewers": ("item", {"kind": "sequence", "from_log": {"by": "video", "item": "user"}}),
    "user_rows": ("context", {"kind": "counter", "by": "user"}),
    "maker_rows": ("item", {"kind": "counter", "by": "maker"}),
    "pair_rows": ("both", {"kind": "counter", "by": ["user", "maker"]}),
    "video_by_land": ("item", {"kind": "cross", "of": ["video", "land"]}),
    "who_by_land": ("both", {"kind": "cross", "of": ["who", "land"]}),
}


def test_sides_follow_the_group_the_item_and_the_keys(tmp_path):
    joins = [
        {"files": save(tmp_path / f"{key}.csv", rows), "key": key}
        for key, rows in {"user": USERS, "video": VIDEOS, "maker": MAKERS}.items()
    ]
    layout = prepared_from(
        tmp_path,
        save(tmp_path / "log.parquet", LOG),
        {name: column for name, (_, column) in COLUMNS.items()},
        joins=joins,
        group="user",
        item="video",
        split={"by": "time", "time": "time"},
    ).layout
    wanted = {name: side for name, (side, _) in COLUMNS.items() if side}
    assert {name: layout.sides[name] for name in wanted} == wanted
    assert set(layout.sides) == {*layout.dense, *(one.name for one in layout.id_fields)}

    without = Layout.parse(layout.model_dump(mode="json", exclude={"sides"}))
    assert {without.side(name) for name in wanted} == {"both"}
