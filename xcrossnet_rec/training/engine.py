"""A model with its tables and optimizers on this rank: all that a checkpoint holds."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Size, Tensor, nn
from torchrec.distributed import TrainPipelineSparseDist

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.embedding.batch import Batch, prefetch
from xcrossnet_rec.embedding.memory import dense_bytes
from xcrossnet_rec.embedding.optimizer import TableOptimizer
from xcrossnet_rec.embedding.planning import describe, plan_tables
from xcrossnet_rec.embedding.shards import LocalShards
from xcrossnet_rec.embedding.stack import DirectLookup, StackedTables, can_stack
from xcrossnet_rec.embedding.tables import Tables
from xcrossnet_rec.models.registry import build_model
from xcrossnet_rec.runs.checkpoint import transfer
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint, table_key
from xcrossnet_rec.runs.checkpoint.transfer import Pieces, State
from xcrossnet_rec.training.averaging import MovingAverage
from xcrossnet_rec.training.network import DensePart, Network, Scored, parallelise
from xcrossnet_rec.training.optimizer import Optimizer
from xcrossnet_rec.training.profiling import Stopwatch


class PlainPipeline:
    """Forward, backward, update: what TorchRec's pipeline does, with nothing overlapped."""

    def __init__(self, network: nn.Module, optimizer: Optimizer, device: torch.device) -> None:
        self._network, self._optimizer, self._device = network, optimizer, device

    def progress(self, batches: Iterator[Batch]) -> Scored:
        batch = next(batches).to(self._device, non_blocking=True)
        if self._network.training:
            self._optimizer.zero_grad()  # first, since a fused kernel takes its rate in `forward`
        loss, scored = self._network(batch)
        if self._network.training:
            loss.backward()
            self._optimizer.step()
        return scored


class Engine:
    def __init__(self, config: Config, layout: Layout, world: World) -> None:
        settings, self._world, self.layout = config.train, world, layout
        torch.manual_seed(settings.seed)
        self.model = world.agree(lambda: build_model(config, layout)).to(world.device)
        self.tables = Tables(layout, self.model.groups)
        self.placement: list[dict[str, Any]] = []
        self._module, pipeline = self._build_network(config)
        self.optimizer = Optimizer(self.model, TableOptimizer(self.shards, settings), settings)
        self._pipeline = pipeline(self._module, self.optimizer, world.device)
        bags = ceil(settings.batch_size / world.size) if world.size > 1 else 0
        self._to_batch = partial(
            Batch.from_rows, tables=self.tables, bags=bags, fixed_shapes=settings.compile
        )
        self._dense = self.model.state_dict()
        self._floats = {key: t for key, t in self._dense.items() if t.is_floating_point()}
        self.average = None
        if settings.average_steps:
            weights = [*self._floats.values(), *(shard.weight for shard in self.shards)]
            every = self.optimizer.tables.sweep_every
            self.average = world.agree(
                lambda: MovingAverage(weights, settings.average_steps, every)
            )
        self.stopwatch = Stopwatch(world)
        self.stopwatch.attach(self)

    def run(self, rows: Iterator[Rows], training: bool) -> Generator[Scored, None, None]:
        """Take a step for each item asked for. Another run may start only once this one ends."""
        self._module.train(training)
        with closing(prefetch(rows, self._to_batch, self._world.device)) as ahead:
            batches = self.stopwatch.waiting_for(ahead)
            while scored := self.step(batches):
                yield scored

    def step(self, batches: Iterator[Batch]) -> Scored | None:
        """The next batch's step, or nothing once there is none."""
        with torch.set_grad_enabled(self._module.training), suppress(StopIteration):
            return self._pipeline.progress(batches)
        return None

    def sweep(self, step: int) -> bool:
        """Decay and average whole tables, if it is time. Say whether the average was updated."""
        if step % self.optimizer.tables.sweep_every:
            return False
        self.optimizer.tables.decay()
        if self.average is not None:
            with self.shards.reading():
                self.average.update(step)
        return self.average is not None

    @contextmanager
    def averaged(self, in_use: bool) -> Iterator[None]:
        """Put the moving average in the weights' place for a while."""
        self._swap(in_use)
        try:
            yield
        finally:
            self._swap(in_use)

    def state(self) -> State:
        """Live views of every tensor, under names and shapes that no plan affects.

        The exception is `row_sum`, which has a column for each column shard of its table.
        """
        averages = iter(self.average.values if self.average else ())
        whole: dict[str, Tensor] = {
            **{f"model/{key}": tensor for key, tensor in self._dense.items()},
            **{f"optimizer/{key}": tensor for key, tensor in self.optimizer.dense_state().items()},
            **{f"average/{key}": next(averages) for key in self._floats if self.average},
            "table_steps": self.optimizer.tables.steps,
        }
        state = {key: Pieces.whole(tensor) for key, tensor in whole.items()}
        for shard in self.shards:
            parts = {"weight": shard.weight, **shard.state}
            if self.average:
                parts["average"] = next(averages)
            for part, tensor in parts.items():
                per_column = shard.weight.shape[1] // tensor.shape[1]
                shape = Size(
                    [self.layout.tables[shard.table], self.tables.padded_width // per_column]
                )
                pieces = state.setdefault(table_key(shard.table, part), Pieces(shape))
                pieces.add(tensor, shard.row, shard.column // per_column)
        return state

    def restore(self, checkpoint: StoredCheckpoint) -> None:
        state = self.state()

        def regroup_row_sums() -> None:
            for table in self.layout.tables:
                key = table_key(table, "row_sum")
                if key in state and list(state[key].shape) != checkpoint.shapes[key]:
                    # Cut into other columns: a row's mean square is the mean of its shards'.
                    stored = checkpoint.table(table, "row_sum")
                    for (row, _), piece in state.pop(key).held.items():
                        piece.copy_(stored.read(row, row + len(piece)).mean(1, keepdim=True))

        with self.shards.editing():
            self._world.agree(regroup_row_sums)
            transfer.load(state, checkpoint, self._world)

    def _build_network(self, config: Config) -> tuple[nn.Module, Any]:
        """Make `network` and `shards`. Returns the module to call, and its kind of pipeline."""
        world, tables, optimizer = self._world, self.tables, config.train.table_optimizer
        dense_part = DensePart(self.model, tables, config, world)
        if config.sharding.type == "none":
            collections = tables.collections(world.device)
            self.network = Network(collections, dense_part)
            self.shards = LocalShards(collections, tables, optimizer)
            return self.network, PlainPipeline

        dense = dense_bytes(config, self.model, world.size)
        plan = world.first(lambda: plan_tables(config, tables, world.cluster(), dense))
        self.placement = describe(config, plan, tables)
        if is_stacked := world.size == 1 and can_stack(tables, plan):
            self.tables = stacked = StackedTables(tables)
            plan = stacked.plan(plan)
        unbuilt = self.tables.collections(torch.device("meta"), config.sharding.table_dtype)
        self.network = Network(unbuilt, dense_part)
        module = parallelise(self.network, plan, config, world)
        collections = {name: self.network.get_submodule(name) for name in unbuilt}
        self.shards = LocalShards(collections, self.tables, optimizer)
        if not is_stacked:
            return module, TrainPipelineSparseDist
        self.network.pooled = DirectLookup(*self.shards.lookups)
        return self.network, PlainPipeline

    def _swap(self, in_use: bool) -> None:
        if self.average is not None and in_use:
            with self.shards.editing():
                self.average.swap()
