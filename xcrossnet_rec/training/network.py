"""The tables and the model as one module, and the parallelism that is applied to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ShardingEnv, ShardingPlan

from xcrossnet_rec.config import Config
from xcrossnet_rec.embedding.batch import Batch
from xcrossnet_rec.embedding.planning import Sharder
from xcrossnet_rec.embedding.tables import Regroup, Tables
from xcrossnet_rec.layers.global_batch import GlobalBatchLayer
from xcrossnet_rec.models.base import Model
from xcrossnet_rec.training.world import World


class Scored(NamedTuple):
    batch: Batch
    logits: Tensor  # [B]
    loss: Tensor  # of the global batch, so equal on every rank; 0 in evaluation


class Head(nn.Module):
    """All that follows the lookup. The pipeline traces its parent, and treats this as a leaf."""

    def __init__(self, model: Model, tables: Tables, world: World, precision: str) -> None:
        super().__init__()
        self.model = model
        self.regroup = Regroup(tables)
        self._world, self._precision = world, precision
        for layer in model.modules():
            if isinstance(layer, GlobalBatchLayer):
                layer.global_sum = world.sum

    def forward(self, pooled: KeyedTensor, batch: Batch) -> tuple[Tensor, Scored]:
        embeddings = self.regroup(pooled, len(batch.dense), batch.divisors)
        in_bf16 = self.training and self._precision == "bf16"
        with torch.autocast(self._world.device.type, torch.bfloat16, enabled=in_bf16):
            output = self.model(batch.dense, embeddings)
        output = output._replace(logits=output.logits.float())

        def mean(values: Tensor) -> Tensor:
            weights = torch.ones_like(batch.labels) if batch.weights is None else batch.weights
            total, weight = self._world.sum(torch.stack([(values * weights).sum(), weights.sum()]))
            return total / weight.clamp(min=torch.finfo(weight.dtype).tiny)

        # Every rank differentiates the global loss, which multiplies the gradients by the number
        # of ranks. DDP and TorchRec divide by it again.
        if self.training:
            loss = self.model.loss(output, batch.labels, mean)
        else:
            loss = output.logits.new_zeros(())
        return loss, Scored(batch, output.logits.detach(), loss.detach())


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


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """TF32 for training steps alone, so that reported metrics are those of the shipped model."""
    former = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "ieee" if precision == "fp32" else "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = former
