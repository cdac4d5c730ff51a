"""The training loss of all tasks together."""

from collections.abc import Callable, Sequence
from functools import partial
from math import exp

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from xcrossnet_rec.tasks.binary import log_sigmoid
from xcrossnet_rec.tasks.outcomes import Outcomes

Reduction = Callable[[Tensor], Tensor]


def training_loss(
    outcomes: Outcomes,
    task_weights: Sequence[float],
    raw: Tensor,
    targets: Tensor,
    weights: Tensor | None,
    global_sum: Reduction | None,
    logit_loss: Callable[[int, Tensor, Reduction], Tensor] | None = None,
) -> Tensor:
    """The weighted sum of each task's mean loss over the global batch's rows that have its label.

    `raw` and `targets` are `[B, T]`, and `weights` `[B]`. `global_sum` adds over ranks, if several.
    `logit_loss(position, labels, mean)` is a model's own loss, for the tasks that have a logit.
    """
    if weights is None and (global_sum or any(task.optional for task in outcomes.tasks)):
        weights = raw.new_ones(len(raw))
    # The main task learns the sampled rate, which its offset undoes. In the others' losses a kept
    # negative stands for all those that were dropped.
    unsampled = weights
    if weights is not None and outcomes.logit_offset and len(outcomes.tasks) > 1:
        unsampled = torch.where(targets[:, 0] == 0, weights * exp(-outcomes.logit_offset), weights)

    events = {event for _, event in outcomes.order}
    log_chances: dict[int, Tensor] = {}
    losses = []
    for at, event in outcomes.order:
        task, own, labels = outcomes.tasks[at], raw[:, at], targets[:, at]
        counted = unsampled if at else weights
        if counted is not None and task.optional:
            counted, labels = counted * ~labels.isnan(), labels.nan_to_num()
        mean = partial(_mean, weights=counted, global_sum=global_sum)
        if at in events:
            chance = log_sigmoid(own if at else own + outcomes.logit_offset)
            log_chances[at] = chance if event is None else chance + log_chances[event]

        if event is not None and task.labelled < 1:
            # Only rows with the event can lack the label, so through the product their outcomes
            # would seem rarer than they are.
            loss = mean(task.losses(own, labels, own.new_zeros(())) * (targets[:, event] == 1))
        elif not task.has_logit:
            given = own.new_zeros(()) if event is None else log_chances[event]
            loss = mean(task.losses(own, labels, given))
        elif logit_loss is None:
            loss = mean(binary_cross_entropy_with_logits(own, labels, reduction="none"))
        else:
            loss = logit_loss(at, labels, mean)
        losses.append(loss if task_weights[at] == 1 else loss * task_weights[at])
    return sum(losses[1:], losses[0])


def _mean(values: Tensor, weights: Tensor | None, global_sum: Reduction | None) -> Tensor:
    if weights is None:
        return values.sum() / max(1, len(values))
    total, weight = (values * weights).sum(), weights.sum()
    if global_sum is not None:
        total, weight = global_sum(torch.stack([total, weight]))
    # With no labelled row, a tiny divisor would make the gradient infinity times zero.
    return total / torch.where(weight > 0, weight, 1)
