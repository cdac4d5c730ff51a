"""Lay a model's embedding groups out as TorchRec tables, and encoded ids as their inputs.

A row holds all the groups side by side, so an id is looked up, sent and updated once. A table
lies in the `pooled` collection, which sums each bag, unless a sequence reads it. It then lies in
the `jagged` one, with every field that shares it, since two collections cannot share a table.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)

from xcrossnet_rec.data.layout import Layout, Rows

WIDTH_MULTIPLE = 4  # FBGEMM refuses other widths
MAX_WIDTH = 1024  # FBGEMM's CUDA kernels are reported to return zeros past this

_COLLECTIONS: dict[str, Any] = {
    "pooled": (EmbeddingBagCollection, EmbeddingBagConfig),
    "jagged": (EmbeddingCollection, EmbeddingConfig),
}


@dataclass(frozen=True)
class TableBlock:
    """One TorchRec table: all of a table's columns, unless it is wider than `MAX_WIDTH`."""

    table: str
    column: int
    rows: int
    features: tuple[int, ...]
    collection: str


class TableLayout:
    """The tables that a layout and a model's groups call for."""

    def __init__(self, layout: Layout, groups: Mapping[str, int]) -> None:
        self.layout, self.groups, self.width = layout, dict(groups), sum(groups.values())
        block_count = ceil(self.width / MAX_WIDTH)
        self.block_width = ceil(self.width / block_count / WIDTH_MULTIPLE) * WIDTH_MULTIPLE
        self.padded_width = block_count * self.block_width
        self.features = layout.id_fields
        self._keys = [f"f{at}" for at in range(len(self.features))]
        jagged = {sequence.table for sequence in layout.sequences}
        self.blocks: dict[str, TableBlock] = {}
        self.readers: dict[str, list[int]] = {}
        """The features that each collection serves."""
        for table, rows in layout.tables.items():
            features = tuple(at for at, one in enumerate(self.features) if one.table == table)
            collection = "jagged" if table in jagged else "pooled"
            self.readers[collection] = sorted([*self.readers.get(collection, ()), *features])
            for column in range(0, self.padded_width, self.block_width):
                # A module's name must be plain, and a column's name can be any text.
                name = f"t{len(self.blocks)}_{re.sub('[^A-Za-z0-9]', '_', table)}"
                self.blocks[name] = TableBlock(table, column, rows, features, collection)
        self.field_keys = [key for at in range(len(layout.fields)) for key in self.output_keys(at)]

    def collections(self, device: torch.device, dtype: str = "fp32") -> dict[str, nn.Module]:
        """Those that hold a table, with their values not yet set."""
        configs: dict[str, list[Any]] = {}
        for name, block in self.blocks.items():
            config = _COLLECTIONS[block.collection][1](
                name=name,
                num_embeddings=block.rows,
                embedding_dim=self.block_width,
                feature_names=[self._keys[at] for at in block.features],
                data_type=DataType[dtype.upper()],
                init_fn=_leave_unset,
            )
            configs.setdefault(block.collection, []).append(config)
        return {name: _COLLECTIONS[name][0](own, device=device) for name, own in configs.items()}

    def ids(self, rows: Rows, collection: str, bags: int = 0) -> KeyedJaggedTensor | None:
        """Make a collection's input. Each key gets empty bags up to `bags`."""
        if (readers := self.readers.get(collection)) is None:
            return None
        keys, ids, lengths, counts = self._keys, rows.ids, rows.lengths, rows.lengths.sum(axis=1)
        if len(readers) < len(keys):
            by_feature = rows.ids_by_feature()
            keys, lengths, counts = [keys[at] for at in readers], lengths[readers], counts[readers]
            ids = np.concatenate([by_feature[at] for at in readers])
        if bags > len(rows):
            lengths = np.pad(lengths, [(0, 0), (0, bags - len(rows))])
        return KeyedJaggedTensor(
            keys=keys,
            values=torch.from_numpy(ids),
            lengths=torch.from_numpy(lengths.reshape(-1)),
            stride=lengths.shape[1],
            # Known here for nothing. Left out, it is read back from the device each step.
            length_per_key=counts.tolist(),
        )

    def output_keys(self, feature: int) -> list[str]:
        """List the keys under which a lookup's result holds a feature, block by block."""
        names = [name for name, block in self.blocks.items() if feature in block.features]
        key = self._keys[feature]
        return [f"{key}@{name}" for name in names] if len(names) > 1 else [key]


def _leave_unset(weight: Tensor) -> Tensor:
    return weight
