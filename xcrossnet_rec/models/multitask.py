"""Several tasks on one model: heads on its hidden values, or else a copy of it for each task."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from xcrossnet_rec.config.tasks import TasksConfig
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.layers.experts import GatedExperts
from xcrossnet_rec.layers.mlp import Mlp
from xcrossnet_rec.layers.named import ByName
from xcrossnet_rec.models.base import BatchMean, History, Inputs, Model, Output, Outputs, Shape


class TaskHeads(nn.Module):
    """A tower for each task, above as many levels of experts as `tasks.sharing` calls for.

    The main task's tower adds to the network's own logits. Towers start at zero, so a run that
    gains a task starts from its former predictions.
    """

    def __init__(
        self, tasks: Sequence[str], width: int, config: TasksConfig, dropout: float
    ) -> None:
        super().__init__()
        levels, own = {
            "shared": (0, 0),
            "mmoe": (1, 0),
            "ple": (config.levels, config.own_experts),
        }[config.sharing]
        self.levels = nn.ModuleList()
        for level in range(1, levels + 1):
            hidden = config.expert_hidden
            self.levels.append(
                GatedExperts(tasks, width, hidden, config.experts, own, level == levels, dropout)
            )
            width = hidden[-1]
        towers = {task: Mlp(width, config.tower_hidden, 1, dropout=dropout) for task in tasks}
        for *_, output in towers.values():
            for parameter in output.parameters():
                nn.init.zeros_(parameter)
        self.towers = ByName(towers)

    def forward(self, hidden: Tensor, main: Tensor) -> Tensor:
        """`[B, H]` and the network's logits `[B, 1]` to `[B, T]`."""
        by_task = [hidden] * len(self.towers)
        for level in self.levels:
            hidden, by_task = level(hidden, by_task)
        outputs = [tower(own) for tower, own in zip(self.towers.values(), by_task, strict=True)]
        return torch.cat([outputs[0] + main, *outputs[1:]], dim=1)


class TaskCopies(ByName):
    """A network for each task after the main one, all on the same tables."""

    def __init__(self, networks: Mapping[str, Model], shape: Shape) -> None:
        super().__init__({task: _Copy(network, shape) for task, network in networks.items()})

    def networks(self) -> list[Model]:
        return [cast(_Copy, copy).network for copy in self.values()]

    def forward(self, inputs: Inputs) -> tuple[Tensor, dict[str, Tensor]]:
        """`[B, T - 1]`, and task t's outputs under `t/`."""
        outputs = [copy(inputs) for copy in self.values()]
        named = {
            f"{task}/{key}": values
            for task, output in enumerate(outputs, start=1)
            for key, values in output.items()
        }
        return torch.stack([output["logits"] for output in outputs], dim=1), named

    def loss(self, task: int, output: Output, labels: Tensor, mean: BatchMean) -> Tensor:
        prefix = f"{task}/"
        own = {k.removeprefix(prefix): v for k, v in output.extras.items() if k.startswith(prefix)}
        return self.networks()[task - 1].loss(Output(output.logits, own), labels, mean)


class _Copy(nn.Module):
    """Rescales each embedding value first. An FM has no other weights to tell tasks apart by."""

    def __init__(self, network: Model, shape: Shape) -> None:
        super().__init__()
        self.network = network
        self.scales = nn.ParameterList(
            torch.ones(shape.fields, width) for width in network.groups.values()
        )

    def forward(self, inputs: Inputs) -> Outputs:
        scaled = {
            group: inputs.embeddings[group] * scale
            for group, scale in zip(self.network.groups, self.scales, strict=True)
        }
        return self.network.named_outputs(inputs._replace(embeddings=scaled))


@torch.no_grad()
def hidden_width(network: Model, shape: Shape) -> int | None:
    """The width of the network's extra `hidden`, if it returns one for two rows of zeros."""

    def zeros(count: int) -> dict[str, Tensor]:
        return {group: torch.zeros(2, count, width) for group, width in network.groups.items()}

    inputs = Inputs(
        torch.zeros(2, shape.dense),
        zeros(shape.fields),
        {name: History(zeros(1), torch.ones(2, 1, dtype=torch.bool)) for name in shape.sequences},
        {name: torch.zeros(2, length) for name, length in shape.vectors.items()},
        shape.field_names,
    )
    hidden = network.eval().named_outputs(inputs).get("hidden")
    network.train()
    if hidden is not None and hidden.ndim != 2:
        raise UserError(
            f"The model's extra 'hidden' has the shape {list(hidden.shape)} for 2 rows. Task heads "
            "need [B, H]: flatten it, or give it another name."
        )
    return None if hidden is None else hidden.shape[1]
