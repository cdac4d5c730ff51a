"""A lone rank's tables, end to end in one TorchRec table, so that a step costs the host the same
however many there are. With no ids to exchange, the rank also calls its kernel directly."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import EmbeddingModuleShardingPlan

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.embedding.planning import Plan
from xcrossnet_rec.embedding.tables import Block, Tables

_MOST_ROWS = (1 << 31) - 1  # FBGEMM's CPU kernels sort ids in 32 bits


def can_stack(tables: Tables, plan: Plan) -> bool:
    """Not shared tables, for which FBGEMM has other arithmetic, nor split or jagged ones."""
    blocks, placed = tables.blocks.values(), plan.get("pooled", {}).values()
    return (
        len(placed) == len(blocks) == len(tables.layout.tables)
        and all(len(block.features) == 1 for block in blocks)
        and all(
            (one.sharding_type, one.compute_kernel) == ("table_wise", "fused") for one in placed
        )
        and sum(block.rows for block in blocks) <= _MOST_ROWS
    )


class StackedTables(Tables):
    """One table and one key, whose B * N bags come row by row: the result is `[B, N, width]`."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables.layout, tables.groups)
        self._bounds = np.cumsum([0, *(self.layout.tables[one.table] for one in self.features)])
        self.blocks = {"stack": Block("", 0, int(self._bounds[-1]), (0,), "pooled")}

    def plan(self, unstacked: Plan) -> Plan:
        first = next(iter(unstacked["pooled"].values()))
        size = [self.blocks["stack"].rows, self.block_width]
        whole = ShardMetadata([0, 0], size, first.sharding_spec.shards[0].placement)
        placed = replace(first, sharding_spec=EnumerableShardingSpec([whole]))
        return {"pooled": EmbeddingModuleShardingPlan(stack=placed)}

    def ids(self, rows: Rows, collection: str, bags: int = 0) -> KeyedJaggedTensor | None:
        if collection != "pooled":
            return None
        lengths, starts = rows.lengths, self._bounds[:-1]
        if (lengths == 1).all():
            ids = np.add(rows.ids.reshape(lengths.shape).T, starts, order="C").reshape(-1)
            offsets = np.arange(lengths.size + 1)
        else:
            by_row = lengths.T.reshape(-1)
            offsets = np.concatenate([[0], by_row.cumsum()])
            moves = lengths.cumsum().reshape(lengths.shape).T.reshape(-1) - offsets[1:]
            ids = rows.ids + np.repeat(starts, lengths.sum(axis=1))
            ids = ids[np.arange(len(ids)) + np.repeat(moves, by_row)]
        return KeyedJaggedTensor(
            self._keys[:1],
            torch.from_numpy(ids),
            offsets=torch.from_numpy(offsets),
            stride=lengths.size,
        )

    def tables_in(self, block: str) -> Iterator[tuple[str, slice]]:
        for at, feature in enumerate(self.features):
            yield feature.table, slice(*self._bounds[at : at + 2].tolist())


class DirectLookup(nn.Module):
    """Takes the place of a stack's sharded collection, and gives `[B * N, width]`."""

    def __init__(self, kernel: nn.Module) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, ids: KeyedJaggedTensor) -> Tensor:
        return self.kernel.forward(ids)
