"""The tables and the model as one module, and the parallelism that is applied to it."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingEnv, ShardingPlan

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.config.training import TrainConfig
from xcrossnet_rec.embedding.batch import Batch
from xcrossnet_rec.embedding.planning import Sharder
from xcrossnet_rec.embedding.tables import Regroup, Tables
from xcrossnet_rec.layers.global_batch import GlobalBatchLayer
from xcrossnet_rec.models.base import Model
from xcrossnet_rec.training.acceleration import compile_dense
from xcrossnet_rec.training.profiling import Stopwatch


class Scored(NamedTuple):
    batch: Batch
    logits: Tensor  # [B]
    loss: Tensor  # of the global batch, so equal on every rank; 0 in evaluation


class Head(nn.Module):
    """All that follows the lookup. The pipeline traces its parent, and treats this as a leaf."""

    def __init__(
        self, model: Model, tables: Tables, world: World, settings: TrainConfig, watch: Stopwatch
    ) -> None:
        super().__init__()
        self.model = model
        self.regroup = Regroup(tables)
        self._world, self._precision, self._watch = world, settings.precision, watch
        self._train_forward = (
            compile_dense(model, world.device) if settings.compile else model.__call__
        )
        for layer in model.modules():
            if isinstance(layer, GlobalBatchLayer):
                layer.global_sum = self._global_sum

    def forward(self, pooled: KeyedTensor, batch: Batch) -> tuple[Tensor, Scored]:
        self._watch.switch_at_gradient(pooled.values(), self._watch.exchange)  # it waits for them
        self._watch.switch("dense")
        embeddings = self.regroup(pooled, len(batch.dense), batch.divisors)
        in_bf16 = self.training and self._precision == "bf16"
        with torch.autocast(self._world.device.type, torch.bfloat16, enabled=in_bf16):
            # Evaluation is not compiled: it would take longer to compile than to run.
            output = (self._train_forward if self.training else self.model)(batch.dense, embeddings)
        output = output._replace(logits=output.logits.float())

        def mean(values: Tensor) -> Tensor:
            weights = torch.ones_like(batch.labels) if batch.weights is None else batch.weights
            total, weight = self._global_sum(torch.stack([(values * weights).sum(), weights.sum()]))
            return total / weight.clamp(min=torch.finfo(weight.dtype).tiny)

        # Every rank differentiates the global loss, which multiplies the gradients by the number
        # of ranks. DDP and TorchRec divide by it again.
        if self.training:
            loss = self.model.loss(output, batch.labels, mean)
        else:
            loss = output.logits.new_zeros(())
        self._watch.switch(self._watch.exchange)
        self._watch.switch_at_gradient(loss, "dense")
        return loss, Scored(batch, output.logits.detach(), loss.detach())

    def _global_sum(self, values: Tensor) -> Tensor:
        if self._world.size == 1:
            return values
        return self._watch.call("communication", self._world.sum, values)


class Network(nn.Module):
    def __init__(self, tables: EmbeddingBagCollection, head: Head) -> None:
        super().__init__()
        self.tables = tables
        self.head = head

    def forward(self, batch: Batch) -> tuple[Tensor, Scored]:
        return self.head(self.tables(batch.ids), batch)


def parallelise(
    network: Network, plan: EmbeddingModuleShardingPlan, config: Config, world: World
) -> nn.Module:
    """Shard `network.tables` in place, and replicate the rest."""
    return DistributedModelParallel(
        network,
        env=ShardingEnv.from_process_group(dist.group.WORLD),
        device=world.device,
        plan=ShardingPlan({"tables": plan}),
        sharders=[Sharder(config)],
        init_data_parallel=world.size > 1,
    )
