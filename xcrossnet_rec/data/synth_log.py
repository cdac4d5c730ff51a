"""Write a synthetic impression log with a user table and an item table.

Part of what decides a click is in the tables, part shows only in a user's earlier clicks, and
part only in an item's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.hashing import uniform

CATEGORIES = ("books", "films", "games", "garden", "music", "shoes", "sport", "toys")
COUNTRIES = ("BR", "DE", "IN", "JP", "US")
DEVICES = ("phone", "tablet", "desktop")
FIRST_DAY = np.datetime64("2025-03-01T00:00:00")
_CHUNK_ROWS = 500_000
_AGE, _COUNTRY, _TASTE, _EAGERNESS, _PRICE, _SELLER, _APPEAL = range(7)


@dataclass(frozen=True)
class Shop:
    """Users and items are numbered from 1, the most active and the most shown first."""

    users: int = 2_000
    items: int = 1_000

    def user_table(self) -> pa.Table:
        users = np.arange(1, self.users + 1)
        country = _names(COUNTRIES, uniform(users, _COUNTRY) * len(COUNTRIES))
        return pa.table({"user_id": users, "age": _age(users), "country": country})

    def item_table(self) -> pa.Table:
        items = np.arange(1, self.items + 1)
        return pa.table(
            {
                "item_id": items,
                "category": _names(CATEGORIES, items % len(CATEGORIES)),
                "seller_id": (uniform(items, _SELLER) * (self.items // 20 + 1)).astype(int) + 1,
                "price": _price(items),
            }
        )

    def log(self, rows: int, seed: int, day: int) -> Iterator[tuple[pa.Table, NDArray[np.float64]]]:
        """Draw one day's rows in order of time, with their true click probabilities."""
        random = np.random.default_rng([seed, day])
        for start in range(0, rows, _CHUNK_ROWS):
            size = min(_CHUNK_ROWS, rows - start)
            seconds = (start + np.arange(size) + random.random(size)) * 86_400 // rows
            users = (random.random(size) ** 1.5 * self.users).astype(np.int64) + 1
            items = (random.random(size) ** 2 * self.items).astype(np.int64) + 1
            position = random.integers(1, 11, size)
            category = items % len(CATEGORIES)
            taste = (uniform(users, _TASTE) * len(CATEGORIES)).astype(np.int64)
            logits = (
                -1.2
                + 2.0 * (category == taste)
                + 1.5 * (uniform(users, _EAGERNESS) - 0.5)
                + 2.0 * (uniform(items, _APPEAL) - 0.5)
                + 0.03 * (_age(users) - 45) * (category % 2 - 0.5)
                - 0.3 * np.log(_price(items) / 20)
                - 0.1 * position
            )
            probabilities = 1 / (1 + np.exp(-logits))
            columns = {
                "time": FIRST_DAY + (day * 86_400 + seconds).astype("timedelta64[s]"),
                "user_id": users,
                "item_id": items,
                "position": position,
                "device": _names(DEVICES, random.integers(len(DEVICES), size=size)),
                "clicked": (random.random(size) < probabilities).astype(np.int8),
            }
            yield pa.table(columns), probabilities


def _names(names: tuple[str, ...], positions: NDArray[np.number]) -> pa.Array:
    return pa.array(names).take(positions.astype(np.int64))


def _age(users: NDArray[np.int64]) -> NDArray[np.int64]:
    return 18 + (uniform(users, _AGE) * 55).astype(np.int64)


def _price(items: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.round(3 * np.exp(4 * uniform(items, _PRICE)), 2)
