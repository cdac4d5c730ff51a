"""Gated experts: MMoE (Ma et al., 2018) and a level of PLE (Tang et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xcrossnet_rec.layers.mlp import Mlp
from xcrossnet_rec.layers.named import ByName


class GatedExperts(nn.Module):
    """Each task mixes the shared experts and its own by a softmax. With none of its own: MMoE.

    Where another level follows, one more gate mixes all experts into its shared input.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        inputs: int,
        hidden: Sequence[int],
        shared: int,
        own: int = 0,
        is_last: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()

        def experts(count: int) -> nn.Module:
            return _Experts(Mlp(inputs, hidden, dropout=dropout) for _ in range(count))

        self.shared = experts(shared)
        self.own = ByName({task: experts(own) for task in tasks})
        self.gates = ByName({task: nn.Linear(inputs, shared + own, bias=False) for task in tasks})
        everyone = shared + own * len(tasks)
        self.shared_gate = None if is_last else nn.Linear(inputs, everyone, bias=False)

    def forward(self, common: Tensor, by_task: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The shared input and each task's, all `[B, inputs]`, to the same as `[B, hidden[-1]]`."""
        shared = self.shared(common)
        own = [experts(values) for experts, values in zip(self.own.values(), by_task, strict=True)]
        mixed = [
            _mix(gate(values), shared + outputs)
            for gate, values, outputs in zip(self.gates.values(), by_task, own, strict=True)
        ]
        if self.shared_gate is not None:
            everyone = shared + [output for outputs in own for output in outputs]
            common = _mix(self.shared_gate(common), everyone)
        return common, mixed


class _Experts(nn.ModuleList):
    def forward(self, values: Tensor) -> list[Tensor]:
        return [expert(values) for expert in self]


def _mix(scores: Tensor, outputs: list[Tensor]) -> Tensor:
    return (scores.softmax(1)[:, :, None] * torch.stack(outputs, dim=1)).sum(1)
