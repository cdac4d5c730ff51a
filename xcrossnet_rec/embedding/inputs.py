"""From the collections' results, whose keys come in the plan's order, to a model's inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedTensor

from xcrossnet_rec.embedding.batch import Batch
from xcrossnet_rec.embedding.tables import Tables
from xcrossnet_rec.models.base import History, Inputs

Jagged = Mapping[str, JaggedTensor]


class Regroup:
    def __init__(self, tables: Tables) -> None:
        self._tables, self._fields = tables, len(tables.layout.fields)
        self._keys = [tables.output_keys(at) for at in range(len(tables.features))]
        self._unpooled = [at for at in tables.readers.get("jagged", ()) if at < self._fields]
        self._wanted = [key for keys in self._keys[: self._fields] for key in keys]
        self._orders: tuple[Tensor, Tensor] | None = None

    def __call__(self, pooled: KeyedTensor | Tensor | None, jagged: Jagged, batch: Batch) -> Inputs:
        layout, rows = self._tables.layout, len(batch.dense)
        values = pooled if isinstance(pooled, Tensor) else self._in_order(pooled, jagged, rows)
        values = values.view(rows, self._fields, self._tables.padded_width)
        if batch.divisors is not None:
            values = values / batch.divisors
        sequences = {
            sequence.name: self._history(
                jagged, self._fields + at, batch.masks[at], batch.slots[at]
            )
            for at, sequence in enumerate(layout.sequences)
        }
        vectors = {}
        if batch.vectors is not None and layout.vectors:
            parts = batch.vectors.split(list(layout.vectors.values()), dim=1)
            vectors = dict(zip(layout.vectors, parts, strict=True))
        return Inputs(batch.dense, self._groups(values), sequences, vectors)

    def _in_order(self, pooled: KeyedTensor | None, jagged: Jagged, rows: int) -> Tensor:
        """Every field's sum, `[B, N * padded_width]`."""
        keys, parts = ([], []) if pooled is None else (pooled.keys(), [pooled.values().float()])
        for key in (key for at in self._unpooled for key in self._keys[at]):
            items = jagged[key]
            sums = torch.segment_reduce(
                items.values().float(), "sum", lengths=items.lengths(), unsafe=True, initial=0
            )
            keys, parts = [*keys, key], [*parts, sums]
        values = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        if len(values) > rows:  # the batch was padded with empty bags
            values = values[:rows]
        if keys == self._wanted:
            return values.contiguous()
        if self._orders is None:
            order = torch.tensor([keys.index(key) for key in self._wanted], device=values.device)
            self._orders = order, order.argsort()
        values = values.unflatten(1, (len(keys), self._tables.block_width))
        return _Permute.apply(values, *self._orders)

    def _history(self, jagged: Jagged, feature: int, mask: Tensor, slots: Tensor) -> History:
        """Items are padded only here, after they have been looked up and sent."""
        blocks = [jagged[key].values().float() for key in self._keys[feature]]
        items = torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]
        padded = items.new_zeros(mask.numel(), items.shape[1]).index_copy_(0, slots, items)
        return History(self._groups(padded.unflatten(0, mask.shape)), mask)

    def _groups(self, values: Tensor) -> dict[str, Tensor]:
        tables, widths = self._tables, list(self._tables.groups.values())
        if widths == [tables.padded_width]:  # a split would copy the gradient for nothing
            return dict.fromkeys(tables.groups, values)
        *groups, _padding = values.split([*widths, tables.padded_width - tables.width], dim=2)
        return dict(zip(tables.groups, groups, strict=True))


class _Permute(torch.autograd.Function):
    """`index_select`, whose own backward pass would add into zeros, on a GPU atomically."""

    @staticmethod
    def forward(context: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.index_select(1, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, context.inverse), None, None
