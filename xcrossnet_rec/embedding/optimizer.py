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
        for _, parameter in self._unfused:
            parameter.grad = None

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each unfused table's weight and gradient."""
        return [(s.weight, p.grad) for s, p in self._unfused if p.grad is not None]

    def step(self) -> None:
        for shard, parameter in self._unfused:
            assert parameter.grad is not None, f"no gradient reached the table {shard.table}"
            self._update(shard, parameter.grad)
        self.steps += 1

    def decay(self) -> None:
        """Shrink every row by what it owes for the last `sweep_every` steps."""
        if not self._settings.table_decay:
            return
        factor = (1 - self._settings.table_decay * self._scale) ** self.sweep_every
        with self._shards.editing():
            for shard in self._shards:
                shard.weight.mul_(factor)

    def _update(self, shard: Shard, gradient: Tensor) -> None:
        """FBGEMM's update rules, for a whole table's gradient."""
        rate, eps = self._settings.table_rate * self._scale, self._settings.table_epsilon
        match self._settings.table_optimizer:
            case "sgd":
                shard.weight.sub_(gradient, alpha=rate)
            case "rowwise_adagrad":
                squares = shard.state["row_sum"].add_(gradient.square().mean(1, keepdim=True))
                shard.weight.addcdiv_(gradient, squares.sqrt().add_(eps), value=-rate)
            case "adagrad":
                squares = shard.state["sum"].addcmul_(gradient, gradient)
                shard.weight.addcdiv_(gradient, squares.sqrt().add_(eps), value=-rate)
            case "adam":
                moments = [shard.state["exp_avg"]], [shard.state["exp_avg_sq"]]
                steps = [torch.full((), float(self.steps), device=gradient.device)]
                adam(
                    [shard.weight], [gradient], *moments, [], steps,
                    lr=rate, eps=eps, beta1=0.9, beta2=0.999,
                    weight_decay=0.0, amsgrad=False, maximize=False, fused=True,
                )  # fmt: skip
