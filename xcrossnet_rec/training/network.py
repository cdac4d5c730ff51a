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


class Scored(NamedTuple):
    batch: Batch
    logits: Tensor  # [B]
    loss: Tensor  # of the global batch, so equal on every rank; 0 in evaluation


class DensePart(nn.Module):
    """All that follows the lookup. The pipeline traces its parent, and treats this as a leaf."""

    def __init__(self, model: Model, tables: Tables, world: World, settings: TrainConfig) -> None:
        super().__init__()
        self.model, self.regroup, self.global_sum = model, Regroup(tables), world.sum
        self._device, self._in_bf16 = world.device, settings.precision == "bf16"
        self._train_forward = (
            compile_dense(model, world.device) if settings.compile else model.__call__
        )
        for layer in model.modules():
            if isinstance(layer, GlobalBatchLayer):
                layer.global_sum = lambda values: self.global_sum(values)

    def forward(self, pooled: KeyedTensor, batch: Batch) -> tuple[Tensor, Scored]:
        embeddings = self.regroup(pooled, len(batch.dense), batch.divisors)
        if not self.training:  # not compiled: it would take longer to compile than to run
            logits = self.model(batch.dense, embeddings).logits
            return logits.new_zeros(()), Scored(batch, logits, logits.new_zeros(()))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16):
            output = self._train_forward(batch.dense, embeddings)
        output = output._replace(logits=output.logits.float())

        def mean(values: Tensor) -> Tensor:
            weights = torch.ones_like(batch.labels) if batch.weights is None else batch.weights
            total, weight = self.global_sum(torch.stack([(values * weights).sum(), weights.sum()]))
            return total / weight.clamp(min=torch.finfo(weight.dtype).tiny)

        # Every rank differentiates the global loss, which multiplies the gradients by the number
        # of ranks. DDP and TorchRec divide by it again.
        loss = self.model.loss(output, batch.labels, mean)
        return loss, Scored(batch, output.logits.detach(), loss.detach())


class Network(nn.Module):
    def __init__(self, tables: EmbeddingBagCollection, dense_part: DensePart) -> None:
        super().__init__()
        self.tables, self.dense_part = tables, dense_part

    def forward(self, batch: Batch) -> tuple[Tensor, Scored]:
        return self.dense_part(self.tables(batch.ids), batch)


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
