"""FBGEMM's update rules for whole tables, which serve wherever no fused kernel does."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from xcrossnet_rec.config.training import TrainConfig

STATE_NAMES = {
    "sgd": (),
    "rowwise_adagrad": ("row_sum",),
    "adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}


def update_tables(
    weights: list[Tensor],
    gradients: list[Tensor],
    state: Mapping[str, list[Tensor]],
    settings: TrainConfig,
    lr: float,
    steps: Tensor,
) -> None:
    """Take one step after `steps` others, in as few kernels for many tables as for one."""
    eps = settings.table_epsilon
    match settings.table_optimizer:
        case "sgd":
            torch._foreach_add_(weights, gradients, alpha=-lr)
        case "rowwise_adagrad":
            joined, rows = torch.cat(gradients), [len(weight) for weight in weights]
            squares = torch.linalg.vector_norm(joined, dim=1, keepdim=True).square_()
            torch._foreach_add_(state["row_sum"], squares.split(rows), alpha=1 / joined.shape[1])
            joined /= torch.cat(state["row_sum"]).sqrt_().add_(eps)
            torch._foreach_add_(weights, joined.split(rows), alpha=-lr)
        case "adagrad":
            torch._foreach_addcmul_(state["sum"], gradients, gradients)
            roots = torch._foreach_sqrt(state["sum"])
            torch._foreach_add_(roots, eps)
            torch._foreach_addcdiv_(weights, gradients, roots, value=-lr)
        case "adam":
            counts = torch.full([len(weights)], float(steps), device=weights[0].device)
            adam(
                weights, gradients, state["exp_avg"], state["exp_avg_sq"], [], list(counts),
                lr=lr, eps=eps, beta1=0.9, beta2=0.999,
                weight_decay=0.0, amsgrad=False, maximize=False, fused=True,
            )  # fmt: skip
