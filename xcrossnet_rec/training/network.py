"""The tables and the model as one module, and the parallelism that is applied to it."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.config import Config
from xcrossnet_rec.embedding.batch import Batch
from xcrossnet_rec.embedding.inputs import Regroup
from xcrossnet_rec.embedding.planning import Plan, sharders
from xcrossnet_rec.embedding.tables import Tables
from xcrossnet_rec.layers.global_batch import GlobalBatchLayer
from xcrossnet_rec.models.base import Inputs, Model
from xcrossnet_rec.models.configured import ConfiguredModel
from xcrossnet_rec.tasks.loss import Labels, training_loss
from xcrossnet_rec.training.acceleration import compile_dense


class Scored(NamedTuple):
    batch: Batch
    logits: Tensor  # [B, T], each task's raw output. A compiled step overwrites the last one's
    loss: Tensor  # of the global batch, so equal on every rank; 0 in evaluation


class DensePart(nn.Module):
    """All that follows the lookup. The pipeline traces its parent, and treats this as a leaf."""

    def __init__(
        self, model: ConfiguredModel, tables: Tables, config: Config, world: World
    ) -> None:
        super().__init__()
        self.model, self.regroup, self.global_sum = model, Regroup(tables), world.sum
        outcomes = tables.layout.outcomes
        _ = outcomes.order  # cached now, since the compiler cannot follow that
        self._loss = partial(training_loss, outcomes, config.data.task_weights)
        self._sum_in_loss: Callable[[Tensor], Tensor] | None = None
        if world.size > 1:
            is_plain_mean = type(model.network).loss is Model.loss
            self._sum_in_loss = self._sum_of_losses if is_plain_mean else self._sum
        self._world, self._in_bf16 = world, config.train.precision == "bf16"
        layers = [layer for layer in model.modules() if isinstance(layer, GlobalBatchLayer)]
        for layer in layers:
            layer.global_sum = self._sum

        # No CUDA graph holds an all-reduce: NCCL would wait for that graph at exit, for ever.
        on_gpu = world.device.type == "cuda"
        self._train_forward, self._train_loss = model.named_outputs, self.loss
        if config.train.compile and world.size == 1:
            self._train_loss = compile_dense(self.loss, as_cuda_graph=on_gpu)
        elif config.train.compile:
            self._train_forward = compile_dense(model.named_outputs, on_gpu and not layers)

    def forward(self, pooled: Any, jagged: Any, batch: Batch) -> tuple[Tensor, Scored]:
        inputs = self.regroup(pooled, jagged, batch)
        if self.training:
            loss, logits = self._train_loss(inputs, batch.targets, batch.weights)
        else:  # not compiled: it would take longer to compile than to run
            logits = self.model.forward_inputs(inputs).logits
            loss = logits.new_zeros(())
        return loss, Scored(batch, logits, loss.detach().clone())

    def loss(
        self, inputs: Inputs, targets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The global batch's loss, and this rank's raw outputs `[B, T]`.

        Every rank differentiates that loss, which multiplies the gradients by the number of
        ranks. DDP and TorchRec divide by it again.
        """
        if self._in_bf16:
            with torch.autocast(self._world.device.type, torch.bfloat16):
                output = self._train_forward(inputs)
            output = {**output, "logits": output["logits"].float()}
        else:
            output = self._train_forward(inputs)
        labels = Labels(targets, weights, None, None, {})
        loss = self._loss(output, labels, self.model.task_loss, self._sum_in_loss)
        return loss, output["logits"].detach()

    def _sum(self, values: Tensor) -> Tensor:
        return self.global_sum(values)  # looked up late, since the stopwatch wraps it

    def _sum_of_losses(self, values: Tensor) -> Tensor:
        """`global_sum` where all ranks get the same gradient, so that none waits for another's."""
        own = values.detach()
        return self.global_sum(own) + (values - own) * self._world.size


class Network(nn.Module):
    def __init__(self, collections: dict[str, nn.Module], dense_part: DensePart) -> None:
        super().__init__()
        self.pooled, self.jagged = collections.get("pooled"), collections.get("jagged")
        self.dense_part = dense_part

    def forward(self, batch: Batch) -> tuple[Tensor, Scored]:
        pooled = None if self.pooled is None else self.pooled(batch.pooled_ids)
        jagged = None if self.jagged is None else self.jagged(batch.jagged_ids)
        return self.dense_part(pooled, jagged, batch)


def parallelise(network: Network, plan: Plan, config: Config, world: World) -> nn.Module:
    """Shard the network's collections in place, and replicate the rest."""

    def awaited(create: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda collection: world.agree(lambda: create(collection))

    with ExitStack() as patches:
        # TorchRec allocates and fills a rank's tables between collectives, and offers no hook.
        for kind in (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection):
            create = awaited(kind._create_lookups)
            patches.enter_context(patch.object(kind, "_create_lookups", create))
        return DistributedModelParallel(
            network,
            env=ShardingEnv.from_process_group(dist.group.WORLD),
            device=world.device,
            plan=ShardingPlan(plan),
            sharders=sharders(config),
            init_data_parallel=world.size > 1,
        )
