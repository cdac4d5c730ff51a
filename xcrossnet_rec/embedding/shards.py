"""One view of the table values on this rank, whichever plan or kernel holds them."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.types import ShardedModule
from torchrec.optim.fused import FusedOptimizerModule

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
    """The shards of the collections, sharded or plain, that this rank holds."""

    def __init__(self, collections: Mapping[str, Any], tables: Tables, optimizer: str) -> None:
        self.tables = tables
        self.kernels: list[Any] = []  # FBGEMM's fused modules
        self.lookups: list[nn.Module] = []  # TorchRec's wrappers of all kernels, fused or not
        self._shards: list[Shard] = []
        self._weights: list[Tensor] = []  # the shards' values and their caches, in few tensors
        self._cached: list[Any] = []  # kernels whose tables are in host memory
        for collection in collections.values():
            if isinstance(collection, ShardedModule):
                modules = nn.ModuleList(collection._lookups).modules()
                self.lookups += [module for module in modules if isinstance(module, BaseEmbedding)]
        for lookup in self.lookups:
            if isinstance(lookup, FusedOptimizerModule):
                self._add_fused(lookup, optimizer)
        for name, block in tables.blocks.items():
            collection = collections[block.collection]
            plan = getattr(collection, "module_sharding_plan", None)
            if plan is None or plan[name].compute_kernel == "dense":
                (held,) = (child for child in collection.children() if hasattr(child, name))
                self._add_unfused(name, held[name].weight, optimizer)

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Read the tensors directly, once any GPU cache in front of them is written back."""
        for kernel in self._cached:
            kernel.flush()
        self._wait_for_gpu()
        with torch.no_grad():
            yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        """As `reading`, and write them too, which leaves the caches empty."""
        with self.reading():
            yield
        for kernel in self._cached:
            kernel.reset_cache_states()

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiply every row where it lies: a host table on the host, and its cache on the GPU."""
        self._wait_for_gpu()
        if self._weights:
            torch._foreach_mul_(self._weights, factor)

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

    def _wait_for_gpu(self) -> None:
        if self._cached:  # the host is about to touch memory that queued kernels write
            torch.cuda.synchronize()

    def _add_fused(self, module: Any, optimizer: str) -> None:
        kernel, names = module.emb_module, STATE_NAMES[optimizer]
        self.kernels.append(kernel)
        if kernel.lxu_cache_weights.numel():
            self._cached.append(kernel)
            self._weights.append(kernel.lxu_cache_weights)
        states = kernel.split_optimizer_states()
        for index, weight in enumerate(map(_where_it_lies, kernel.split_embedding_weights())):
            if len(weight) == 0:  # a row-wise table with fewer rows than there are ranks
                continue
            config = module.config.embedding_tables[index]
            row, column = config.local_metadata.shard_offsets
            column += self.tables.blocks[config.name].column
            state = {
                name: _where_it_lies(states[index][at]).view(len(weight), -1)
                for at, name in enumerate(names)
            }
            self._weights.append(weight)
            for table, rows in self.tables.tables_in(config.name):
                own = {name: part[rows] for name, part in state.items()}
                self._shards.append(Shard(table, row, column, weight[rows], own))

    def _add_unfused(self, name: str, parameter: nn.Parameter, optimizer: str) -> None:
        block, weight = self.tables.blocks[name], parameter.data
        state = {
            name: torch.zeros_like(weight[:, :1] if name == "row_sum" else weight)
            for name in STATE_NAMES[optimizer]
        }
        self._weights.append(weight)
        self._shards.append(Shard(block.table, 0, block.column, weight, state, parameter))


def _where_it_lies(tensor: Tensor) -> Tensor:
    """A host table passes for a CUDA tensor, so that all work on it would cross PCIe."""
    is_on_host = tensor.is_cuda and torch.ops.fbgemm.is_uvm_tensor(tensor)
    return torch.ops.fbgemm.uvm_to_cpu(tensor) if is_on_host else tensor
