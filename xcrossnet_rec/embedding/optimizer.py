"""The tables' optimizer and decay, with the same arithmetic on fused and unfused tables."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from xcrossnet_rec.config.training import TrainConfig
from xcrossnet_rec.embedding.shards import LocalShards, Shard

_SWEPT_VALUES_PER_STEP = 20_000_000  # about 4 ms of a CPU's time
_SHORTEST_SWEEP = 10


class TableOptimizer:
    """Fused kernels update their rows in the backward pass. `step` updates the other tables."""

    def __init__(self, shards: LocalShards, settings: TrainConfig) -> None:
        self._shards, self._settings = shards, settings
        self._unfused = [(s, s.parameter) for s in shards if s.parameter is not None]
        self._scale = 1.0
        self.steps = torch.zeros((), dtype=torch.int64)
        """Updates so far, those of a parent run included."""
        values = sum(shards.tables.layout.tables.values()) * shards.tables.padded_width
        self.sweep_every = settings.sweep_every or max(
            _SHORTEST_SWEEP, values // _SWEPT_VALUES_PER_STEP
        )

    def begin_step(self, scale: float) -> None:
        """Clear the gradients, and hand the kernels this step's rate and count."""
        self._scale = scale
        for kernel in self._shards.kernels:
            kernel.set_learning_rate(self._settings.table_rate * scale)
            kernel.iter_cpu.fill_(self.steps)  # evaluation advances the kernel's own count
            if not self.steps:  # which it reads back from the device when this one is 0
                kernel.iter.zero_()
        for _, parameter in self._unfused:
            parameter.grad = None

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each unfused table's weight and gradient."""
        return [(s.weight, p.grad) for s, p in self._unfused if p.grad is not None]

    def step(self) -> None:
        if self._unfused:
            gradients = [gradient for _, gradient in self.gradients()]
            assert len(gradients) == len(self._unfused), "no gradient reached a table"
            self._update([shard for shard, _ in self._unfused], gradients)
        self.steps += 1

    def decay(self) -> None:
        """Shrink every row by what it owes for the last `sweep_every` steps."""
        if not self._settings.table_decay:
            return
        self._shards.scale((1 - self._settings.table_decay * self._scale) ** self.sweep_every)

    def _update(self, shards: list[Shard], gradients: list[Tensor]) -> None:
        """FBGEMM's update rules for whole tables, in as few kernels for many tables as for one."""
        rate, eps = self._settings.table_rate * self._scale, self._settings.table_epsilon
        weights = [shard.weight for shard in shards]
        state = {name: [shard.state[name] for shard in shards] for name in shards[0].state}
        match self._settings.table_optimizer:
            case "sgd":
                torch._foreach_add_(weights, gradients, alpha=-rate)
            case "rowwise_adagrad":
                joined, rows = torch.cat(gradients), [len(weight) for weight in weights]
                squares = torch.linalg.vector_norm(joined, dim=1, keepdim=True).square_()
                torch._foreach_add_(
                    state["row_sum"], squares.split(rows), alpha=1 / joined.shape[1]
                )
                joined /= torch.cat(state["row_sum"]).sqrt_().add_(eps)
                torch._foreach_add_(weights, joined.split(rows), alpha=-rate)
            case "adagrad":
                torch._foreach_addcmul_(state["sum"], gradients, gradients)
                roots = torch._foreach_sqrt(state["sum"])
                torch._foreach_add_(roots, eps)
                torch._foreach_addcdiv_(weights, gradients, roots, value=-rate)
            case "adam":
                steps = torch.full([len(shards)], float(self.steps), device=weights[0].device)
                adam(
                    weights, gradients, state["exp_avg"], state["exp_avg_sq"], [], list(steps),
                    lr=rate, eps=eps, beta1=0.9, beta2=0.999,
                    weight_decay=0.0, amsgrad=False, maximize=False, fused=True,
                )  # fmt: skip
