"""Telling a misspelt column from a key that is merely extra.

Where a side table or a default can stand in for a column, a slip in its name would otherwise
change the score without a word.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from xcrossnet_rec.data.read.blocks import plain_name

_MOST_KEYS = 500  # of one request's unknown keys are looked at, which bounds the work
_LONGEST_KEY = 300


class Spelling:
    def __init__(self, read: Collection[str], log_columns: Collection[str] | None) -> None:
        """Without the log's columns, any key may be one of them, so none counts as a slip."""
        self._names = {plain_name(one): one for one in _with_records(sorted(read))}
        self._honest = {*self._names, *map(plain_name, _with_records(log_columns or ()))}
        self._most = 0 if log_columns is None else _MOST_KEYS
        self._letters = {name: _letters(name) for name in self._names}
        self._resembled = lru_cache(4 * _MOST_KEYS)(self._find_resembled)

    def suspects(self, keys: Iterable[Any]) -> dict[str, list[str]]:
        """Those of the keys that nearly match columns which the model reads, with these columns."""
        unknown = (key for key in map(str, keys) if plain_name(key) not in self._honest)
        short = (key for key in islice(unknown, self._most) if len(key) <= _LONGEST_KEY)
        return {key: names for key in short if (names := self._resembled(key))}

    def _find_resembled(self, key: str) -> list[str]:
        letters, digits = _letters(plain_name(key))
        return [
            self._names[name]
            for name, (its_letters, its_digits) in self._letters.items()
            # `feature_2` is another column than `feature_1`.
            if digits == its_digits and _is_slip(letters, its_letters, name.rpartition(".")[2])
        ]


def given_names(keys: Iterable[str]) -> set[str]:
    """The plain names of these columns, and of the records that they lie in."""
    return set(map(plain_name, _with_records(keys)))


def _with_records(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        yield name
        yield from (name[: dot.start()] for dot in re.finditer(r"\.", name[:_LONGEST_KEY]))


def _letters(name: str) -> tuple[str, list[str]]:
    """The name without separators, so that `userId` is `user_id`, and the numbers in it."""
    return re.sub(r"[\W_]", "", name), re.findall(r"\d+", name)


def _is_slip(key: str, name: str, field: str) -> bool:
    """A longer `field`, the name's last part, may have more slips."""
    if len(field) < 5 and key[:1] != name[:1]:  # `page` is no misspelt `age`
        return sorted(key) == sorted(name) and _within(key, name, 1)
    edits = 0 if len(field) < 3 else 1 if len(field) < 12 else 2 if len(field) < 16 else 3
    return len(set(key) ^ set(name)) <= 2 * edits and _within(key, name, edits)


def _within(a: str, b: str, edits: int) -> bool:
    """Whether so many letters added, dropped, changed or swapped turn `a` into `b`."""
    if a == b or not edits or abs(len(a) - len(b)) > edits:
        return a == b
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])] + [(a[2:], b[2:])] * (a[:2] == b[1::-1])
    return any(_within(*rest, edits - 1) for rest in rests)
