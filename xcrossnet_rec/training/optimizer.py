"""The one optimizer that the pipeline drives: L2, clipping, and both parts' updates."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from xcrossnet_rec.config.training import TrainConfig
from xcrossnet_rec.embedding.optimizer import TableOptimizer
from xcrossnet_rec.models.base import Model, ParameterGroup


class _AdamState(NamedTuple):
    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Optimizer:
    def __init__(self, model: Model, tables: TableOptimizer, settings: TrainConfig) -> None:
        self.tables, self._model, self._settings = tables, model, settings
        self._groups = [group for group in model.parameter_groups() if group.parameters]
        self._adam = {
            parameter: _AdamState(
                torch.zeros((), device=parameter.device),
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
            )
            for group in self._groups
            if group.optimizer == "adam"
            for parameter in group.parameters
        }
        self._ones = [torch.ones_like(state.step) for state in self._adam.values()]
        self._step, self._scale = 0, 1.0

    def schedule(self, step: int, scale: float) -> None:
        """Name the coming step, and what both rates are multiplied by in it."""
        self._step, self._scale = step, scale

    def zero_grad(self) -> None:
        self.tables.begin_step(self._scale)
        for group in self._groups:
            for parameter in group.parameters:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        settings = self._settings
        due = [
            (group, [(p, p.grad) for p in group.parameters if p.grad is not None])
            for group in self._groups
            if self._step % group.period == group.phase
        ]
        dense: list[tuple[Tensor, Tensor]] = [pair for _, pairs in due for pair in pairs]
        tables = self.tables.gradients() if settings.table_l2 or settings.clip_tables else []
        _add_l2(dense, settings.dense_l2)
        _add_l2(tables, settings.table_l2)
        if settings.clip_norm:
            _clip(dense + tables if settings.clip_tables else dense, settings.clip_norm)
        for group, pairs in due:
            if pairs:
                self._update(group, *zip(*pairs, strict=True))
        self.tables.step()

    def dense_state(self) -> dict[str, Tensor]:
        """Adam's live tensors, keyed `PARAMETER/NAME`."""
        return {
            f"{name}/{key}": tensor
            for name, parameter in self._model.named_parameters()
            if parameter in self._adam
            for key, tensor in self._adam[parameter]._asdict().items()
        }

    def _update(self, group: ParameterGroup, weights: Any, gradients: Any) -> None:
        """The kernels of `torch.optim`, whose Python takes longer than they do."""
        rate = (group.lr or self._settings.dense_lr) * self._scale
        if group.optimizer == "sgd":
            torch._foreach_add_(weights, gradients, alpha=-rate)
            return
        steps, means, squares = zip(*map(self._adam.__getitem__, weights), strict=True)
        torch._foreach_add_(steps, self._ones[: len(steps)])
        torch._fused_adam_(
            weights, gradients, means, squares, [], steps,
            lr=rate, eps=self._settings.dense_eps, beta1=0.9, beta2=0.999,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip


def _add_l2(pairs: list[tuple[Tensor, Tensor]], strength: float) -> None:
    if strength and pairs:
        weights, gradients = zip(*pairs, strict=True)
        torch._foreach_add_(gradients, weights, alpha=strength)


def _clip(pairs: list[tuple[Tensor, Tensor]], limit: float) -> None:
    if gradients := [gradient for _, gradient in pairs]:
        torch._foreach_mul_(gradients, (limit / (get_total_norm(gradients) + 1e-6)).clamp(max=1))
