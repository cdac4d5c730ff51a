"""The one optimizer that the pipeline drives: L2, clipping, and both parts' updates."""

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from xcrossnet_rec.config.training import TrainConfig
from xcrossnet_rec.embedding.optimizer import TableOptimizer
from xcrossnet_rec.models.base import Model, ParameterGroup


class Optimizer:
    def __init__(self, model: Model, tables: TableOptimizer, settings: TrainConfig) -> None:
        self.tables, self._model, self._settings = tables, model, settings
        self._groups = [(g, self._build(g)) for g in model.parameter_groups() if g.parameters]
        self._step, self._scale = 0, 1.0

    def schedule(self, step: int, scale: float) -> None:
        """Name the coming step, and what both rates are multiplied by in it."""
        self._step, self._scale = step, scale

    def zero_grad(self) -> None:
        self.tables.begin_step(self._scale)
        for _, optimizer in self._groups:
            optimizer.zero_grad()

    @torch.no_grad()
    def step(self) -> None:
        settings = self._settings
        due = [(g, optimizer) for g, optimizer in self._groups if self._step % g.period == g.phase]
        dense: list[tuple[Tensor, Tensor]] = [
            (p, p.grad) for group, _ in due for p in group.parameters if p.grad is not None
        ]
        tables = self.tables.gradients() if settings.table_l2 or settings.clip_tables else []
        _add_l2(dense, settings.dense_l2)
        _add_l2(tables, settings.table_l2)
        if settings.clip_norm:
            _clip(dense + tables if settings.clip_tables else dense, settings.clip_norm)
        for group, optimizer in due:
            optimizer.param_groups[0]["lr"] = (group.lr or settings.dense_lr) * self._scale
            optimizer.step()
        self.tables.step()

    def dense_state(self) -> dict[str, Tensor]:
        """Adam's live tensors, keyed `PARAMETER/NAME`."""
        return {
            f"{name}/{key}": tensor
            for name, parameter in self._model.named_parameters()
            for _, optimizer in self._groups
            for key, tensor in optimizer.state.get(parameter, {}).items()
        }

    def _build(self, group: ParameterGroup) -> torch.optim.Optimizer:
        if group.optimizer == "sgd":
            return torch.optim.SGD(group.parameters)
        adam = torch.optim.Adam(group.parameters, eps=self._settings.dense_eps, fused=True)
        for parameter in group.parameters:  # made now, so that a checkpoint can load into it
            adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return adam


def _add_l2(pairs: list[tuple[Tensor, Tensor]], strength: float) -> None:
    if strength and pairs:
        weights, gradients = zip(*pairs, strict=True)
        torch._foreach_add_(gradients, weights, alpha=strength)


def _clip(pairs: list[tuple[Tensor, Tensor]], limit: float) -> None:
    if gradients := [gradient for _, gradient in pairs]:
        torch._foreach_mul_(gradients, (limit / (get_total_norm(gradients) + 1e-6)).clamp(max=1))
