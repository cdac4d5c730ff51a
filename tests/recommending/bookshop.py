"""A synthetic bookshop, whose readers keep to one genre and often read a series in order."""

import random
from datetime import datetime, timedelta

from tests.serving.shop import write_csv
from xcrossnet_rec import load_config

GENRES = ["crime", "poetry", "travel", "science"]
SOLD, USERS = 120, 300
BOOKS = [
    {
        "book": book,
        "genre": GENRES[book % 4],
        "price": f"{5 + book * 7 % 30}.50",
        "author": f"author {book % 20}",
        "tags": "|".join(tag for at, tag in enumerate("abc") if book >> at & 1),
        "published": f"20{10 + book % 14}-06-01",
        "in_stock": int(book % 5 > 0),
    }
    for book in range(SOLD)
]
NEW_BOOKS = [BOOKS[at] | {"book": 1000 + at} for at in range(4)]


def purchases():
    """Yield each reader's in order. The binding is the book's own, but only the log has it."""
    draw = random.Random(0)
    for user in range(USERS):
        shelf, time = list(range(user % 4, SOLD, 4)), datetime(2024, 3, 1, user % 24)
        at = draw.randrange(len(shelf))
        for _ in range(1 if user == 0 else draw.randint(4, 12)):
            book, time = shelf.pop(at % len(shelf)), time + timedelta(hours=draw.randint(1, 60))
            binding = "cloth" if book % 3 else "paper"
            yield {"reader": f"r{user}", "book": book, "time": str(time), "binding": binding}
            at = at if draw.random() < 0.6 else draw.randrange(len(shelf))


def histories():
    found = {}
    for row in purchases():
        found.setdefault(row["reader"], []).append(row)
    return found


def impressions():
    """Each purchase was shown beside a book of any genre, which was passed over."""
    draw = random.Random(1)
    for row in purchases():
        shown = {"reader": row["reader"], "time": row["time"], "device": draw.choice("xy")}
        yield shown | {"book": row["book"], "bought": 1}
        yield shown | {"book": draw.randrange(SOLD), "bought": 0}


def _config(folder, log, model, **data):
    books = [{name: row[name] for name in ("book", "genre", "price")} for row in BOOKS]
    data |= {"train": str(write_csv(folder / "log.csv", log)), "cache": str(folder / "cache")}
    data["joins"] = [{"files": str(write_csv(folder / "books.csv", books)), "key": "book"}]
    train = {"device": "cpu", "threads": 1}
    return {"data": data | {"group": "reader"}, "model": model, "train": train}


def recommender_config(folder, name, log=None, **split):
    config = _config(
        folder,
        log or purchases(),
        {"name": name},
        labels={"book": "next_item"},
        split={"by": "leave_one_out", "time": "time"} | split,
        columns={"genre": "category", "price": "number", "binding": "category"},
    )
    if name in ("popular", "covisitation"):
        return load_config(config)
    small = {"model.embedding_dim": 16, "model.max_length": 6, "train.batch_size": 256}
    return load_config(config, small | {"train.epochs": 8, "sharding.type": "none"})


def ranker_config(folder):
    history = {"by": "reader", "item": "book", "where": "bought"}
    columns = dict.fromkeys(["reader", "book", "genre", "device"], "category") | {"price": "number"}
    columns["book_history"] = {"kind": "sequence", "target": "book", "from_log": history}
    split = {"by": "time", "time": "time"}
    model = {"name": "fm", "embedding_dim": 4}
    config = _config(folder, impressions(), model, label="bought", columns=columns, split=split)
    return load_config(config, {"train.epochs": 1, "sharding.type": "none"})
