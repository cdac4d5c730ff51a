"""Encoded rows as TorchRec's jagged batches, made ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.embedding.tables import Tables

_HAND_OVERS_AHEAD = 3
_ROWS_AT_A_TIME, _MOST_AT_A_TIME = 8192, 16


@dataclass
class Batch(Pipelineable):
    """One rank's part of a global batch."""

    dense: Tensor  # [B, M]
    pooled_ids: KeyedJaggedTensor | None  # keys of B bags or more
    jagged_ids: KeyedJaggedTensor | None
    targets: Tensor  # [B, T]
    weights: Tensor | None  # [B]
    groups: Tensor | None  # [B]
    divisors: Tensor | None  # [B, N, 1]: tables always sum, and these turn sums into means
    vectors: Tensor | None  # [B, V]
    masks: tuple[Tensor, ...]  # each sequence's [B, L], right-aligned
    slots: tuple[Tensor, ...]  # where each of its items goes in the flattened mask

    @classmethod
    def from_rows(
        cls, rows: Rows, tables: Tables, bags: int = 0, fixed_shapes: bool = False
    ) -> "Batch":
        """L is the batch's longest sequence, or with `fixed_shapes` the longest possible."""

        def tensor(array: np.ndarray | None) -> Any:
            return None if array is None else torch.from_numpy(array)

        layout, masks = tables.layout, []
        for sequence, lengths in zip(
            layout.sequences, rows.lengths[len(layout.fields) :], strict=True
        ):
            longest = sequence.max_length if fixed_shapes else lengths.max(initial=1)
            masks.append(np.arange(longest, 0, -1) <= lengths[:, None])
        columns = (rows.targets, rows.weights, rows.groups, rows.divisors(layout), rows.vectors)
        return cls(
            tensor(rows.dense),
            tables.ids(rows, "pooled", bags),
            tables.ids(rows, "jagged", bags),
            *map(tensor, columns),
            tuple(map(tensor, masks)),
            tuple(tensor(np.flatnonzero(mask)) for mask in masks),
        )

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        if self.dense.device == device:
            return self
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        self._map(lambda part: part.record_stream(stream))

    def _map(self, change: Callable[[Any], Any]) -> "Batch":
        def changed(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(change, part))
            return None if part is None else change(part)

        return Batch(*map(changed, vars(self).values()))


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out 32 streams in turn, so a new one for each stretch would soon be NCCL's."""
    return torch.cuda.Stream(device)


def prefetch(
    source: Iterator[Rows], convert: Callable[[Rows], Batch], device: torch.device
) -> Generator[Batch, None, None]:
    """Read and convert batches on a second thread, which also copies them to a GPU."""
    stream = _copy_stream(device) if device.type == "cuda" else None

    def make_batches() -> list[Batch]:
        """Several if they are small, since each hand-over between the threads costs as much."""
        batches: list[Batch] = []
        for rows in source:
            batches.append(convert(rows))
            if len(batches) >= min(_MOST_AT_A_TIME, _ROWS_AT_A_TIME / max(1, len(rows))):
                break
        if stream is not None:
            # The device too, or a new thread would open a context on GPU 0.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                batches = [batch.pin_memory().to(device, non_blocking=True) for batch in batches]
            stream.synchronize()
        return batches

    with ThreadPoolExecutor(1, "prefetch") as thread:
        ahead = deque(thread.submit(make_batches) for _ in range(_HAND_OVERS_AHEAD))
        while batches := ahead.popleft().result():
            ahead.append(thread.submit(make_batches))
            for batch in batches:
                if stream is not None:
                    batch.record_stream(torch.cuda.current_stream(device))
                yield batch
