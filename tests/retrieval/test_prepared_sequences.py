"""What `prepare` makes of a recommender's log, and the batches that training reads from it."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from tests.retrieval.walks import ITEMS, START, by_user, config_of, walks, written
from xcrossnet_rec import UserError, prepare, train
from xcrossnet_rec.data.sequences.batches import Sampling, SequenceReader, SequenceSource

ROWS = walks()
LEAVE_ONE_OUT = {"data.split.by": "leave_one_out"}


def asked(log, split):
    """Each query's items, with its target last."""
    ids, (_, histories, targets, _) = log.catalogue.ids.to_pylist(), log.queries(split)
    return sorted([ids[x] for x in (*histories[[at]].flat(), t)] for at, t in enumerate(targets))


@pytest.mark.parametrize("test", [0.1, 0])
def test_leave_one_out_holds_out_each_users_last_events(tmp_path, test):
    shuffled = [ROWS[at] for at in np.random.default_rng(0).permutation(len(ROWS))]
    overrides = LEAVE_ONE_OUT | {"data.split.test": test}
    log = prepare(config_of(tmp_path, shuffled, overrides)).sequences
    whole = sorted(own for own in by_user(ROWS).values() if len(own) > 1 + bool(test))
    assert asked(log, "test") == (whole if test else [])
    assert asked(log, "valid") == sorted(own[:-1] if test else own for own in whole)
    assert log.lengths_before(3).sum() == len(ROWS)  # which a bundle ships


def test_under_leave_one_out_recent_is_late_in_a_sequence_and_popularity_counts_all(tmp_path):
    paths = [["old", "old", "new", "x", "y"]] * 9
    rows = [
        {"user": u, "item": x, "time": START + t}
        for u, p in enumerate(paths)
        for t, x in enumerate(p)
    ]
    log = prepare(config_of(tmp_path, rows, LEAVE_ONE_OUT | {"data.repeats": "keep"})).sequences
    rule = log.rule(log.baselines["popularity"], "latest")
    at = [log.catalogue.ids.to_pylist().index(x) for x in ("old", "new", "x", "y")]
    recent, total = np.expm1(rule.counts.popularity[at].T)
    assert total == pytest.approx([18, 9, 0, 0], abs=1e-4)
    assert recent == pytest.approx([9 * (0.5 ** (1 / 3) + 0.5 ** (2 / 3)), 9, 0, 0], abs=1)
    assert (rule.weights.recent, rule.weights.total) == (0, 1)


def test_by_time_a_query_knows_all_earlier_events_and_the_counts_do_not(tmp_path):
    data = prepare(config_of(tmp_path, ROWS, {"data.lag": "7d"}))
    log, tested = data.sequences, data.splits["test"].rows
    ends = range(len(ROWS) - tested + 1, len(ROWS) + 1)
    assert asked(log, "test") == sorted(by_user(ROWS[:n])[ROWS[n - 1]["user"]] for n in ends)
    known = {"valid": data.splits["train"].rows, "test": len(ROWS) - tested, "latest": len(ROWS)}
    for split, events in known.items():
        assert np.expm1(log.rule(None, split).counts.popularity[:, 1]).round().sum() == events


def test_with_no_time_the_files_order_counts(tmp_path):
    log = prepare(config_of(tmp_path, ROWS, {"data.split.time": None})).sequences
    assert asked(log, "test") == sorted(own for own in by_user(ROWS).values() if len(own) > 2)


def test_only_positive_rows_with_a_user_and_an_item_are_events(tmp_path):
    shown = [row | {"item": "shown", "action": "skip"} for row in ROWS[::2]]
    blank = [row | {key: None, "action": "buy"} for key in ("user", "item") for row in ROWS[::9]]
    rows = [*(row | {"action": "buy"} for row in ROWS), *shown, *blank]
    label = {"kind": "next_item", "where": "action", "positive": "buy"}
    log = prepare(config_of(tmp_path, rows, LEAVE_ONE_OUT | {"data.labels.item": label})).sequences
    assert asked(log, "test") == sorted(own for own in by_user(ROWS).values() if len(own) > 2)
    assert log.size == ITEMS + 1


def test_seen_items_are_dropped_unless_people_come_back_to_them(tmp_path):
    again = [*ROWS, *(row | {"time": row["time"] + 1} for row in ROWS[::5])]
    assert prepare(config_of(tmp_path, ROWS)).sequences.drops_seen
    assert not prepare(config_of(tmp_path, again)).sequences.drops_seen
    told = {"data.labels.item.repeats": False}
    assert prepare(config_of(tmp_path, again, told)).sequences.drops_seen


def test_popularity_fades_where_items_turn_over(tmp_path):
    old = [("old", hour) for hour in range(80) for _ in range(5)]
    events = enumerate([*old, *(("new", hour) for hour in range(80, 120) for _ in range(4))])
    rows = [{"user": at, "item": item, "time": START + 3600 * hour} for at, (item, hour) in events]
    rows.append({"user": -1, "item": "stray", "time": START - 10**9})
    scores = prepare(config_of(tmp_path, rows, {"data.top_k": 1})).splits["test"].popularity
    assert scores["popularity"]["recall@1"] == 1


def test_attributes_are_what_the_item_or_the_user_decides(tmp_path):
    rows = [row | {"slot": at % 7} for at, row in enumerate(ROWS)]
    prices = [{"item": f"i{at}", "price": at} for at in range(5, ITEMS + 3)]
    overrides = {
        "data.columns": {"shelf": "category", "age": "number", "slot": "category"},
        "data.columns.price": "number",
        "data.joins": [{"files": written(tmp_path / "prices.parquet", prices), "key": "item"}],
    }
    data = prepare(config_of(tmp_path, rows, overrides))
    sides = [data.layout.side(name) for name in ("shelf", "price", "age", "slot")]
    assert sides == ["item", "item", "context", "both"]
    assert sorted(data.sequences.catalogue.ids.to_pylist()) == sorted(
        f"i{at}" for at in range(ITEMS + 3)
    )


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    log = prepare(config_of(tmp_path_factory.mktemp("log"), ROWS, LEAVE_ONE_OUT)).sequences
    return SequenceReader.of(log, 4, False)


def lessons(source, steps):
    """Each query's window, its next item and the negatives that count, by their ids' table rows."""
    for rows in (next(source) for _ in range(steps)):
        ids, packed = rows.ids_by_feature()[0], rows.packed
        counts = np.ones((len(packed.queries), len(packed.negatives)), bool)
        counts.reshape(-1)[packed.hits] = False
        for slot, positive, own in zip(packed.queries, packed.positives, counts, strict=True):
            window = packed.items.ravel()[slot - packed.positions.ravel()[slot] : slot + 1]
            negatives, draw = ids[packed.negatives[own]], packed.draws.ravel()[slot]
            yield tuple(ids[window]), ids[positive], frozenset(negatives), draw


def test_an_epoch_trains_every_position_once_against_what_could_be_recommended(reader):
    source = SequenceSource(reader, Sampling(ITEMS, 0, 0), 50, seed=0)
    (rows,) = (x.items for x in reader.items.lists.values())
    row_of = dict(zip(reader.log.catalogue.ids.to_pylist(), rows, strict=True))
    trained = [[row_of[x] for x in own[:-2] or own] for own in by_user(ROWS).values()]
    pairs = Counter(pair for own in trained for pair in pairwise(own))
    first, second = (list(lessons(source, source.epoch_steps)) for _ in range(2))
    for epoch in (first, second):
        assert Counter((window[-1], positive) for window, positive, *_ in epoch) == pairs
    assert {x[0] for x in first} != {x[0] for x in second}  # long sequences are cut anew
    for window, positive, negatives, _ in first:
        assert len(window) <= 4 and negatives == set(rows) - {positive, *window}


def test_any_number_of_ranks_share_out_the_same_steps(reader):
    def steps(rank, ranks):
        source = SequenceSource(reader, Sampling(16, 0.5, 0.1), 6, 0, rank, ranks)
        return Counter(lessons(source, 30))

    assert steps(0, 1) == sum((steps(rank, 3) for rank in range(3)), Counter())


def test_log_q_is_the_chance_of_being_drawn(reader):
    source = SequenceSource(reader, Sampling(20, 0.5, 0), 8, seed=0)
    drawn, chances = Counter(), {}
    for rows in (next(source) for _ in range(400)):
        ids = rows.ids_by_feature()[0][rows.packed.negatives]
        drawn.update(ids)
        chances |= zip(ids, np.exp(rows.packed.log_q[rows.packed.negatives]), strict=True)
    assert max(chances.values()) > 1.3 * min(chances.values())
    assert {item: n / 400 for item, n in drawn.items()} == pytest.approx(chances, abs=0.08)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.group": None}, "data.group"),
        ({"data.labels.age": "number"}, "takes no other label"),
        ({"data.labels.item.positive": "1"}, r"labels\.item\.where"),
        ({"data.labels.item.delay": "1d"}, "does not apply"),
        ({"data.split.by": "stratified"}, "time or leave_one_out"),
        ({"data.columns.item": "number"}, "as a category"),
        ({"model.name": "dcnv2"}, "sasrec, hstu"),
        ({"model.heads": 5}, "multiple of model.heads"),
        ({"data.group": "time"}, "two events"),
        ({"train.compile": True}, "train.compile=false"),
        ({"train.monitor": "ndcg@7"}, "data.top_k"),
    ],
)
def test_a_mistake_is_named(tmp_path, overrides, message):
    rows = [row | {"time": START + at} for at, row in enumerate(ROWS[:100])]
    with pytest.raises(UserError, match=message):
        train(config_of(tmp_path, rows, overrides), tmp_path / "run", quiet=True)


def test_a_ranker_cannot_take_a_recommenders_settings(tiny_config, tmp_path):
    for key, value in (("model.name", "sasrec"), ("data.split.by", "leave_one_out")):
        with pytest.raises(UserError, match="next_item"):
            train(tiny_config, tmp_path, {key: value}, quiet=True)
