"""Turn a lookup's results, whose keys come in the plan's order, into a model's inputs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedTensor

from xcrossnet_rec.embedding.batch import Batch
from xcrossnet_rec.embedding.table_layout import TableLayout
from xcrossnet_rec.models.base import History, Inputs, split_named

Jagged = Mapping[str, JaggedTensor]


class LookupResult(NamedTuple):
    """A batch with its embeddings, as the tables gave them."""

    batch: Batch
    keys: list[str]
    pooled: Tensor | None  # [B or more, keys * block_width], or [B, N, padded_width] in order
    jagged: Jagged

    @classmethod
    def of(cls, batch: Batch, pooled: KeyedTensor | None, jagged: Jagged | None) -> "LookupResult":
        keys, values = ([], None) if pooled is None else (pooled.keys(), pooled.values())
        return cls(batch, keys, values, jagged or {})

    def tensors(self) -> list[Tensor]:
        pooled = [] if self.pooled is None else [self.pooled]
        return pooled + [items.values() for items in self.jagged.values()]


class Regroup:
    """A context's embeddings are copied to its candidates only here, after they have been sent."""

    def __init__(self, tables: TableLayout) -> None:
        self._tables, self._fields = tables, len(tables.layout.fields)
        self._keys = [tables.output_keys(at) for at in range(len(tables.features))]
        self._unpooled = [at for at in tables.readers.get("jagged", ()) if at < self._fields]
        self._orders: tuple[Tensor, Tensor] | None = None

    def __call__(self, found: LookupResult) -> Inputs:
        tables, layout, batch = self._tables, self._tables.layout, found.batch
        values = self._in_order(found)
        if values.shape != (shape := (len(batch.dense), self._fields, tables.padded_width)):
            values = values.view(shape)
        if batch.divisors is not None:
            values = values / batch.divisors
        if batch.holders is not None:
            values = values.gather(0, batch.holders[: self._fields].T[:, :, None].expand_as(values))
        sequences = {one.name: self._history(found, at) for at, one in enumerate(layout.sequences)}
        vectors = {} if batch.vectors is None else split_named(batch.vectors, layout.vectors)
        embeddings = split_named(values, tables.groups)
        return Inputs(batch.dense, embeddings, sequences, vectors, packed=batch.labels.packed)

    def _in_order(self, found: LookupResult) -> Tensor:
        """Put the fields' sums in the layout's order, as B rows of N * padded_width values."""
        keys, wanted, rows = found.keys, self._tables.field_keys, len(found.batch.dense)
        parts = [] if found.pooled is None else [found.pooled.float()]
        for key in (key for at in self._unpooled for key in self._keys[at]):
            items = found.jagged[key]
            sums = torch.segment_reduce(
                items.values().float(), "sum", lengths=items.lengths(), unsafe=True, initial=0
            )
            keys, parts = [*keys, key], [*parts, sums]
        values = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        if len(values) > rows:  # the batch was padded with empty bags
            values = values[:rows]
        if keys == wanted:
            return values.contiguous()
        if self._orders is None:
            order = torch.tensor([keys.index(key) for key in wanted], device=values.device)
            self._orders = order, order.argsort()
        values = values.unflatten(1, (len(keys), self._tables.block_width))
        return _Permute.apply(values, *self._orders)

    def _history(self, found: LookupResult, sequence: int) -> History:
        """Pad a sequence's items, which have travelled jagged."""
        batch, feature = found.batch, self._fields + sequence
        mask, slots = batch.masks[sequence], batch.slots[sequence]
        blocks = [found.jagged[key].values().float() for key in self._keys[feature]]
        items = torch.cat(blocks, dim=1) if len(blocks) > 1 else blocks[0]
        padded = items.new_zeros(mask.numel(), items.shape[1]).index_copy_(0, slots, items)
        padded = padded.unflatten(0, mask.shape)
        if batch.holders is not None:
            padded, mask = (x.index_select(0, batch.holders[feature]) for x in (padded, mask))
        return History(split_named(padded, self._tables.groups), mask)


class _Permute(torch.autograd.Function):
    """`index_select`, whose own backward pass would add into zeros, on a GPU atomically."""

    @staticmethod
    def forward(context: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.index_select(1, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, context.inverse), None, None
