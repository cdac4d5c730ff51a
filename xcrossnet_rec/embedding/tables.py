"""How a model's embedding groups become TorchRec tables, and how lookups become groups again.

A row holds all the groups side by side, so an id is looked up, sent and updated once.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor

from xcrossnet_rec.data.layout import Layout

WIDTH_MULTIPLE = 4  # FBGEMM refuses other widths
MAX_WIDTH = 1024  # FBGEMM's CUDA kernels are reported to return zeros past this


def feature_key(field: int) -> str:
    return f"f{field}"


@dataclass(frozen=True)
class Block:
    """One TorchRec table: all of a table's columns, unless it is wider than `MAX_WIDTH`."""

    table: str
    column: int
    rows: int
    fields: tuple[int, ...]


class Tables:
    """The tables that a layout and a model's groups call for."""

    def __init__(self, layout: Layout, groups: Mapping[str, int]) -> None:
        self.layout = layout
        self.groups = dict(groups)
        self.width = sum(groups.values())
        block_count = ceil(self.width / MAX_WIDTH)
        self.block_width = ceil(self.width / block_count / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        self.padded_width = block_count * self.block_width
        self.blocks: dict[str, Block] = {}
        for table, rows in layout.tables.items():
            fields = tuple(i for i, field in enumerate(layout.fields) if field.table == table)
            for column in range(0, self.padded_width, self.block_width):
                # A module's name must be plain, and a column's name can be any text.
                name = f"t{len(self.blocks)}_{re.sub('[^A-Za-z0-9]', '_', table)}"
                self.blocks[name] = Block(table, column, rows, fields)

    def collection(self, device: torch.device, dtype: str = "fp32") -> EmbeddingBagCollection:
        """The collection, with its values not yet set."""
        configs = [
            EmbeddingBagConfig(
                name=name,
                num_embeddings=block.rows,
                embedding_dim=self.block_width,
                feature_names=[feature_key(field) for field in block.fields],
                data_type=DataType[dtype.upper()],
                init_fn=_leave_unset,
            )
            for name, block in self.blocks.items()
        ]
        return EmbeddingBagCollection(configs, device=device)

    def output_keys(self) -> list[str]:
        """The keys of a lookup's result, field by field and then block by block."""
        is_split = self.block_width < self.padded_width
        return [
            f"{feature_key(field)}@{name}" if is_split else feature_key(field)
            for field in range(len(self.layout.fields))
            for name, block in self.blocks.items()
            if field in block.fields
        ]


def _leave_unset(weight: Tensor) -> Tensor:
    return weight


class _Permute(torch.autograd.Function):
    """`index_select`, whose own backward pass would add into zeros, on a GPU atomically."""

    @staticmethod
    def forward(context: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.index_select(1, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, context.inverse), None, None


class Regroup(nn.Module):
    """Turns a lookup's result, whose keys come in the plan's order, into the model's groups."""

    def __init__(self, tables: Tables) -> None:
        super().__init__()
        self._tables = tables
        self._keys = tables.output_keys()
        self._orders: tuple[Tensor, Tensor] | None = None

    def forward(self, pooled: KeyedTensor, rows: int, divisors: Tensor | None) -> dict[str, Tensor]:
        """From `[B or more, keys * block_width]` to each group's `[B, N, width]`."""
        tables, values, keys = self._tables, pooled.values().float(), pooled.keys()
        if len(values) > rows:  # the batch was padded with empty bags
            values = values[:rows]
        if keys != self._keys:
            if self._orders is None:
                order = torch.tensor([keys.index(k) for k in self._keys], device=values.device)
                self._orders = order, order.argsort()
            values = values.unflatten(1, (len(keys), tables.block_width))
            values = _Permute.apply(values, *self._orders)
        values = values.reshape(len(values), len(tables.layout.fields), tables.padded_width)
        if divisors is not None:
            values = values / divisors
        widths = list(tables.groups.values())
        if widths == [tables.padded_width]:  # a split would copy the gradient for nothing
            return dict.fromkeys(tables.groups, values)
        *groups, _padding = values.split([*widths, tables.padded_width - tables.width], dim=2)
        return dict(zip(tables.groups, groups, strict=True))
