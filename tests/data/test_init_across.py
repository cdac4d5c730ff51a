"""What `init` finds by looking across columns: labels, leaks, roles, histories and joins."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.data.logs import contents
from xcrossnet_rec import UserError, init, load_config, prepare
from xcrossnet_rec.cli import app

ROWS = 2000


def feed():
    random = np.random.default_rng(0)
    videos = random.zipf(1.3, ROWS) % 150
    return pd.DataFrame(
        {
            "time_ms": 1_700_000_000_000 + 300_000 * np.arange(ROWS),
            "user_id": random.integers(150, size=ROWS),
            "video_id": videos,
            "position": random.integers(1, 6, ROWS),
            "click": (random.random(ROWS) < 0.3 + 0.2 * (videos % 2)).astype(int),
        }
    )


FEED = feed()


def noise(seed):
    return np.random.default_rng([1, seed]).random(ROWS)


@pytest.fixture
def draft(tmp_path):
    def draft(frame, *overrides, label="click", **options):
        overrides = [f"data.cache={tmp_path}", *overrides]
        report = init(frame, label, tmp_path / "c.yaml", overrides=overrides, **options)
        assert load_config(report.path) == report.config
        return report

    return draft


def test_the_user_the_time_and_the_position(draft):
    report = draft(FEED.assign(signup_time=FEED.time_ms - 10**9, user_tier=FEED.user_id % 7))
    data = report.config.data
    assert (data.group, data.split.by, data.split.time) == ("user_id", "time", "time_ms")
    assert data.columns["position"].serve_as == 1
    assert report.warnings == []
    assert "data.lag" in report.findings["History and counters"]


def test_roles_give_way_to_the_user_and_to_doubt(draft):
    data = draft(FEED, "data.group=video_id", "data.split.by=stratified").config.data
    assert (data.group, data.split.by) == ("video_id", "stratified")
    report = draft(FEED.assign(customer=FEED.user_id))
    assert report.config.data.group == "user_id"
    assert "If the user is 'customer', set data.group" in report.findings["Group"]
    early = draft(FEED.assign(click=FEED.click * (FEED.index < 1500)))
    assert early.config.data.split.by == "stratified"


def test_each_label_gets_its_kind(draft):
    frame = FEED.assign(
        watch_ms=(noise(0) * 9000).round() * FEED.click,
        liked=np.where(noise(1) < 0.2, None, noise(2) < 0.3),
        orders=(noise(3) ** 8 * 3).astype(int),
        page=np.where(noise(4) < 0.3, "thanks", "other"),
    )
    labels = ["click", "watch_ms", "liked", "orders", "page"]
    report = draft(frame, "data.labels.liked.after=click", label=labels, positive=["thanks"])
    tasks = report.config.data.tasks
    assert [task.name for task in tasks] == labels
    assert [task.kind for task in tasks] == ["binary", "number", "binary", "number", "binary"]
    assert (tasks[2].after, tasks[4].positive) == ("click", ("thanks",))
    assert not report.columns.keys() & labels
    prepare(report.path)
    [alone] = draft(frame, label="watch_ms").config.data.tasks
    assert alone.kind == "number"


def test_ratings_may_be_either_kind(draft):
    frame = FEED.assign(stars=1 + FEED.index % 5)
    with pytest.raises(UserError, match=r"--positive .* data\.labels\.stars=number"):
        draft(frame, label="stars")
    assert (
        draft(frame, "data.labels.stars=number", label="stars").config.data.tasks[0].kind
        == "number"
    )


def test_ignored_columns(draft):
    report = draft(FEED.assign(dwell=FEED.click + noise(0)), ignore=["Dwell", "time_ms"])
    assert report.columns["dwell"] == report.columns["time_ms"] == ("left out", "ignored")
    assert (report.warnings, report.config.data.split.by) == ([], "stratified")
    unclear = FEED.assign(day=["01/02/2024", "03/04/2024"] * 1000, a="2.5", b="3,5")
    assert draft(unclear, ignore=["Day", "b"]).columns["day"][1] == "ignored"
    with pytest.raises(UserError, match="Did you mean --ignore 'position'"):
        draft(FEED, ignore=["positon"])


def test_a_column_far_stronger_than_the_rest(draft):
    [warning] = draft(FEED.assign(seen=FEED.click ^ (noise(0) < 0.12))).warnings
    assert warning.startswith("'seen' is far stronger than the rest")


@pytest.mark.parametrize(
    "columns",
    [
        {"a": FEED.click ^ (noise(0) < 0.5), "b": noise(0) < 0.5},
        {"a": noise(0) * 9 + FEED.click * 2, "b": noise(0) * 9},
        {name: FEED.click ^ (noise(at) < 0.25) for at, name in enumerate("abcde")},
    ],
    ids=["either", "difference", "many weak ones"],
)
def test_columns_that_leak_together(draft, columns):
    [warning] = draft(FEED.assign(**columns)).warnings
    named, _ = warning.split(" may leak together")
    assert len({f"'{name}'" for name in columns} & {*named.replace(",", "").split()}) >= 2


def test_other_outcomes_are_left_out_unless_trusted(draft):
    frame = FEED.assign(is_like=noise(0) < 0.1, basket=FEED.click * (noise(1) < 0.1))
    report = draft(frame.assign(watch_time_7d=noise(2), likes=(noise(3) * 99).round()))
    assert [name for name, one in report.config.data.columns.items() if not one] == [
        "is_like",
        "basket",
    ]
    assert report.warnings[0].startswith("'is_like' and 'basket' would leak the label")
    assert "only where 'click' is positive" in report.columns["basket"][1]
    report = draft(frame, "data.columns.basket=category", trust=["Is_Like", "basket"])
    columns = report.config.data.columns
    assert (columns["is_like"].trusted, columns["basket"].trusted, report.warnings) == (
        True,
        True,
        [],
    )
    with pytest.raises(UserError, match="Remove --trust basket"):
        draft(frame, trust="basket", ignore="basket")


def earlier(column, own=False):
    """Each row's user's earlier values, oldest first."""
    seen, lists = {}, []
    for user, value, click in zip(FEED.user_id, column, FEED.click, strict=True):
        lists.append([*seen.setdefault(user, []), *[value] * (own and click)])
        seen[user].append(value)
    return lists


def test_a_list_of_another_columns_values_is_a_history(draft):
    genres = "g" + (FEED.video_id % 9).astype(str)
    frame = FEED.assign(
        trail=earlier(FEED.video_id),
        genre=genres,
        trail_genres=earlier(genres),
        trail_ages=earlier(noise(0) * 100),
        tags=[list(range(1, 2 + at % 5)) for at in range(ROWS)],
    )
    report = draft(frame)
    columns = report.config.data.features
    assert (columns["trail"].target, columns["trail"].table) == ("video_id", "video_id")
    assert "oldest first" in report.columns["trail"][1]
    assert (columns["trail_genres"].target, columns["trail_genres"].beside) == ("genre", "trail")
    assert (columns["trail_ages"].buckets, columns["trail_ages"].beside) == ("log", "trail")
    assert (columns["tags"].kind, report.warnings) == ("list", [])
    prepare(report.path)


def padded(lists, width=12, left=False):
    lists = [one[:width] for one in lists]
    return [[0] * (width - len(x)) * left + x + [0] * (width - len(x)) * (not left) for x in lists]


@pytest.mark.parametrize("left", [False, True])
def test_a_history_that_is_reversed_or_padded_gets_its_settings(draft, left):
    frame = FEED.assign(video_id=FEED.video_id + 1)
    trail, ages = ([x[::-1] for x in earlier(one)] for one in (frame.video_id, noise(0) * 100))
    report = draft(frame.assign(trail=padded(trail, left=left), ages=padded(ages, left=left)))
    columns = report.config.data.features
    assert (columns["trail"].newest_first, columns["trail"].padding) == (True, "0")
    assert (columns["ages"].beside, columns["ages"].buckets, report.warnings) == (
        "trail",
        "log",
        [],
    )
    tidy = draft(frame.assign(trail=earlier(frame.video_id)), "data.columns.trail.max_length=12")
    untidy = draft(frame.assign(trail=padded(trail, left=left)))
    assert contents(prepare(untidy.config)) == contents(prepare(tidy.config))


def test_the_order_of_histories_that_are_all_full(draft):
    trail = [[7, 8, 9, 11, *one][::-1][:4] for one in earlier(FEED.video_id)]
    column = draft(FEED.assign(history=trail)).config.data.columns["history"]
    assert (column.newest_first, column.padding) == (True, None)


def test_a_history_that_holds_its_outcome_is_left_out(draft):
    frame = FEED.assign(trail=earlier(FEED.video_id, own=True), ages=earlier(noise(0), own=True))
    report = draft(frame)
    assert report.columns["trail"][1].startswith("holds the row's own outcome")
    assert report.columns["trail"][0] == report.columns["ages"][0] == "left out"
    assert draft(frame, trust="trail").config.data.columns["trail"].trusted


USERS = pd.DataFrame(
    {"id": range(140), "age": 20 + np.arange(140) % 50, "country": ["SE", "NO"] * 70}
)
VIDEOS = pd.DataFrame(
    {
        "VideoID": np.arange(150.0),
        "author": [f"a{at % 30}" for at in range(150)],
        "title": [f"clip {at}" for at in range(150)],
        "country": ["US", "DE", "JP"] * 50,
        "length": np.arange(150) / 4 + 1,
    }
)


def test_joins_find_their_keys_and_bring_a_history_and_counters(tmp_path):
    FEED.to_parquet(tmp_path / "log.parquet")
    USERS.to_csv(tmp_path / "users.csv", index=False)
    VIDEOS.to_csv(tmp_path / "videos.csv", index=False, sep=";", decimal=",")
    joins = f"--join {tmp_path}/users.csv --join {tmp_path}/videos.csv"
    command = f"init {tmp_path}/log.parquet {joins} --label click --out {tmp_path}/c.yaml"
    said = CliRunner().invoke(app, f"{command} --ignore age data.cache={tmp_path}").output
    assert f"matches {(FEED.user_id < 140).mean():.1%}" in said
    data = load_config(tmp_path / "c.yaml").data
    assert [(join.key, join.file_key, join.prefix) for join in data.joins] == [
        (("user_id",), ("id",), ""),
        (("video_id",), ("VideoID",), "videos_"),
    ]
    kinds = {name: column and column.kind for name, column in data.columns.items()}
    joined = {"age": None, "country": "category", "videos_title": None, "videos_length": "number"}
    derived = {"video_id_history": "sequence", "videos_author_click_rate": "counter"}
    assert kinds.items() >= (joined | derived).items()
    prepare(tmp_path / "c.yaml")


def test_wider_keys_and_values_that_change(draft):
    pairs = FEED[["user_id", "video_id"]].drop_duplicates()
    prices = pd.DataFrame(
        {
            "video_id": [*range(150)] * 2,
            "valid_from": ["2023-01-01"] * 150 + ["2023-11-17"] * 150,
            "price": np.arange(300) / 8,
        }
    )
    report = draft(FEED, join=[pairs.assign(affinity=noise(0)[: len(pairs)]), prices])
    assert [(join.key, join.as_of) for join in report.config.data.joins] == [
        (("user_id", "video_id"), None),
        (("video_id",), "valid_from"),
    ]
    prepare(report.path)
    with pytest.raises(UserError, match="several rows for some values of 'video_id'"):
        draft(FEED, join=prices.drop(columns="valid_from"))


def test_a_key_that_no_name_gives_away_can_be_given(draft, tmp_path):
    USERS.rename(columns={"id": "person"}).to_csv(tmp_path / "a.csv", index=False)
    advice = r"No column of .*data\.joins\.0\.key=\w+ data\.joins\.0\.file_key=person"
    with pytest.raises(UserError, match=advice):
        draft(FEED, join=tmp_path / "a.csv")
    join = f"data.joins=[{{files: {tmp_path}/a.csv, key: user_id, file_key: person}}]"
    assert draft(FEED, join).columns["age"][0] == "number"


def test_the_report_shows_users_text_as_text(draft):
    report = draft(FEED.assign(**{"<u>$x$": ["<i>", "y"] * 1000}))
    assert "<u>" not in report._repr_html_()
    assert "&lt;u&gt;" in report._repr_html_()
    assert "Group: 'user_id'" in repr(report)
