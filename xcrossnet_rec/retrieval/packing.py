"""Pack sequences of any lengths into the rows of one rectangle, so that little is padding."""

from bisect import bisect_left, insort
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import Ragged, spans, starts_of


class Packing(NamedTuple):
    """Where the T events of some sequences lie in `[R, L]`. L is the longest one's length."""

    slots: NDArray[np.int64]  # [T], in the flattened rectangle, sequence after sequence
    lengths: NDArray[np.integer]
    shape: tuple[int, int]

    @classmethod
    def of(cls, lengths: NDArray[np.integer]) -> "Packing":
        """Put each sequence, the longest first, in the fullest row that has room for it."""
        width, rows, starts = int(lengths.max(initial=1)), 0, np.zeros(len(lengths), np.int64)
        gaps: list[tuple[int, int]] = []  # each one's size and start, ascending
        order = np.argsort(-lengths, kind="stable")
        for at, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            if (fitting := bisect_left(gaps, (length, 0))) < len(gaps):
                size, start = gaps.pop(fitting)
            else:
                size, start, rows = width, rows * width, rows + 1
            starts[at] = start
            insort(gaps, (size - length, start + length))
        return cls(spans(starts, lengths), lengths, (max(rows, 1), width))

    @property
    def positions(self) -> NDArray[np.int64]:
        """`[R, L]`: each event's place in its sequence. Padding is 0, so nothing attends to it."""
        return self.spread(spans(np.zeros(len(self.lengths), np.int64), self.lengths))

    @property
    def last_slots(self) -> NDArray[np.int64]:
        """Each sequence's newest event's slot. An empty sequence gets any slot."""
        return np.append(0, self.slots)[starts_of(self.lengths) + self.lengths]

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """Lay `[T, ...]` out as `[R, L, ...]`, with zeros as padding."""
        spread = np.zeros((self.shape[0] * self.shape[1], *values.shape[1:]), values.dtype)
        spread[self.slots] = values
        return spread.reshape(*self.shape, *values.shape[1:])

    def ages(self, times: Ragged) -> NDArray[np.float32]:
        """`[R, L]`: the seconds from each event to the newest of its sequence."""
        newest = (times.starts + times.lengths - 1).repeat(times.lengths)
        return self.spread((times.items[newest] - times.flat()).astype(np.float32))


class Packed(NamedTuple):
    """A batch's sequences, as arrays or as tensors. They name items and users by their rows in it.

    It has T queries, each of which is a sequence up to one of its events.
    """

    items: Any  # [R, L]
    users: Any  # [R, L], or None where users have no attributes
    positions: Any  # [R, L]
    ages: Any  # [R, L]
    queries: Any  # [T], slots
    # The rest is for training.
    draws: Any = None  # [R, L], a random number for each event, whichever rank has it
    positives: Any = None  # [T], the item that came next
    negatives: Any = None  # [N], which all queries share
    log_q: Any = None  # [B], the log of the chance that an item is among the negatives
    hits: Any = None  # in the flattened [T, N], the negatives that are none for their query
