"""One view of the table values on this rank, whichever plan or kernel holds them."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbeddingBag,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from xcrossnet_rec.embedding.tables import Tables

STATE_NAMES = {
    "sgd": (),
    "rowwise_adagrad": ("row_sum",),
    "adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}
_SEEDED_ROWS = 4096  # rows that draw their initial values from one seed


@dataclass(frozen=True)
class Shard:
    """A rectangle of one table, starting at `row` and `column`. Its tensors are live views."""

    table: str
    row: int
    column: int
    weight: Tensor  # [rows, columns]
    state: dict[str, Tensor]  # like the weight, but `row_sum` is [rows, 1]
    parameter: nn.Parameter | None = None  # holds the gradient, unless the kernel is fused


class LocalShards:
    """The shards of a collection, sharded or plain, that this rank holds."""

    def __init__(self, collection: nn.Module, tables: Tables, optimizer: str) -> None:
        self.tables = tables
        self.kernels: list[Any] = []  # FBGEMM's fused modules
        self.lookups: list[nn.Module] = []  # TorchRec's wrappers of all kernels, fused or not
        self._shards: list[Shard] = []
        unfused = list(tables.blocks)
        if isinstance(collection, ShardedEmbeddingBagCollection):
            plan = collection.module_sharding_plan
            unfused = [name for name in unfused if plan[name].compute_kernel == "dense"]
            for module in nn.ModuleList(collection._lookups).modules():
                if isinstance(module, BaseBatchedEmbeddingBag):
                    self.lookups.append(module)
                if isinstance(module, BatchedFusedEmbeddingBag):
                    self._add_fused(module, optimizer)
        for name in unfused:
            self._add_unfused(
                name, collection.get_parameter(f"embedding_bags.{name}.weight"), optimizer
            )

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Read or write the tensors directly, past any GPU cache in front of them."""
        for kernel in self.kernels:
            kernel.flush()
        with torch.no_grad():
            yield
        for kernel in self.kernels:
            kernel.reset_cache_states()

    def initialise(self, seed: int, std: float) -> None:
        """Draw values that depend on the seed, the table and the row, and not on the plan."""
        with self.editing():
            for shard in self:
                for rows, drawn in self.draws(shard, seed, std):
                    shard.weight[rows] = drawn

    def draws(self, shard: Shard, seed: int, std: float) -> Iterator[tuple[slice, Tensor]]:
        """Runs of the shard's rows, with their initial values."""
        end = shard.row + len(shard.weight)
        columns = slice(shard.column, shard.column + shard.weight.shape[1])
        for start in range(shard.row - shard.row % _SEEDED_ROWS, end, _SEEDED_ROWS):
            drawn = self._draw(seed, shard.table, start, std)[:, columns]
            low, high = max(start, shard.row), min(start + _SEEDED_ROWS, end)
            yield slice(low - shard.row, high - shard.row), drawn[low - start : high - start]

    def _draw(self, seed: int, table: str, start: int, std: float) -> Tensor:
        rows = min(_SEEDED_ROWS, self.tables.layout.tables[table] - start)
        random = np.random.default_rng([seed, zlib.crc32(table.encode()), start])
        values = random.standard_normal((rows, self.tables.padded_width), dtype=np.float32)
        values[:, self.tables.width :] = 0
        return torch.from_numpy(values).mul_(std)

    def _add_fused(self, module: BatchedFusedEmbeddingBag, optimizer: str) -> None:
        kernel, names = module.emb_module, STATE_NAMES[optimizer]
        self.kernels.append(kernel)
        states = kernel.split_optimizer_states()
        for index, weight in enumerate(kernel.split_embedding_weights()):
            if len(weight) == 0:  # a row-wise table with fewer rows than there are ranks
                continue
            config = module.config.embedding_tables[index]
            block, (row, column) = (
                self.tables.blocks[config.name],
                config.local_metadata.shard_offsets,
            )
            state = {name: states[index][i].view(len(weight), -1) for i, name in enumerate(names)}
            self._shards.append(Shard(block.table, row, block.column + column, weight, state))

    def _add_unfused(self, name: str, parameter: nn.Parameter, optimizer: str) -> None:
        block, weight = self.tables.blocks[name], parameter.data
        state = {
            name: torch.zeros_like(weight[:, :1] if name == "row_sum" else weight)
            for name in STATE_NAMES[optimizer]
        }
        self._shards.append(Shard(block.table, 0, block.column, weight, state, parameter))
