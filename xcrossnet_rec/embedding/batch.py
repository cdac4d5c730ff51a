"""Encoded rows as TorchRec's jagged batches, made ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.embedding.tables import feature_key

_BATCHES_AHEAD = 4


@dataclass
class Batch(Pipelineable):
    """One rank's part of a global batch."""

    dense: Tensor  # [B, M]
    ids: KeyedJaggedTensor  # N keys, of B bags or more
    labels: Tensor  # [B]
    weights: Tensor | None  # [B]
    groups: Tensor | None  # [B]
    divisors: Tensor | None  # [B, N, 1]: tables always sum, and these turn sums into means

    @classmethod
    def from_rows(cls, rows: Rows, layout: Layout, bags: int = 0) -> "Batch":
        """Pad each key with empty bags up to `bags`, the same number on every rank.

        Gloo cannot gather the gradients of row-wise tables from ranks of unequal batches.
        """

        def tensor(array: np.ndarray | None) -> Any:
            return None if array is None else torch.from_numpy(array)

        divisors = rows.divisors(layout)
        lengths = np.pad(rows.lengths, [(0, 0), (0, max(0, bags - len(rows)))])
        ids = KeyedJaggedTensor(
            keys=[feature_key(field) for field in range(len(layout.fields))],
            values=tensor(rows.ids),
            lengths=tensor(lengths.reshape(-1)),
            stride=lengths.shape[1],
            # Known here for nothing. Left out, it is read back from the device each step.
            length_per_key=rows.lengths.sum(axis=1).tolist(),
        )
        columns = (rows.labels, rows.weights, rows.groups, divisors)
        return cls(tensor(rows.dense), ids, *map(tensor, columns))

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        self._map(lambda part: part.record_stream(stream))

    def _map(self, change: Callable[[Any], Any]) -> "Batch":
        parts: list[Any] = [None if part is None else change(part) for part in vars(self).values()]
        return Batch(*parts)


def prefetch(
    source: Iterator[Rows], layout: Layout, device: torch.device, bags: int = 0
) -> Generator[Batch, None, None]:
    """Read and convert batches on a second thread, into pinned memory for a GPU."""

    def make_batch() -> Batch | None:
        if (rows := next(source, None)) is None:
            return None
        batch = Batch.from_rows(rows, layout, bags)
        if device.type != "cuda":
            return batch
        with torch.cuda.device(device):  # a new thread would otherwise open a context on GPU 0
            return batch.pin_memory()

    with ThreadPoolExecutor(1, "prefetch") as thread:
        ahead = deque(thread.submit(make_batch) for _ in range(_BATCHES_AHEAD))
        while (batch := ahead.popleft().result()) is not None:
            ahead.append(thread.submit(make_batch))
            yield batch
