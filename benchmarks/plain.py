"""XCrossNet's equations as the paper writes them, on the parameters of our module."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


def xcrossnet(model: nn.Module, dense: Tensor, vectors: Tensor) -> Tensor:
    """Logits `[B]` from `[B, M]` and `[B, N, K]`. It calls none of `model`'s code."""
    cross, product, attention = model.cross, model.product, model.attention

    orders = [dense]  # Eq. 1
    for weight, bias in zip(cross.weight, cross.bias, strict=True):
        orders.append(dense * (orders[-1] @ weight)[:, None] + bias)
    crosses = torch.stack(orders, dim=1)  # [B, I, M]

    first = linear(vectors.flatten(1), product.first_order.weight)  # Eq. 9
    second = torch.einsum("tn,bnk->btk", product.theta, vectors).square().sum(2)  # Eq. 8
    products = torch.stack([first, second], dim=1)  # [B, 2, T]

    hidden = (  # Eq. 10, as [B, I, 2, Z]
        linear(crosses, attention.from_dense.weight)[:, :, None]
        + linear(products, attention.from_sparse.weight, attention.from_sparse.bias)[:, None]
    )
    scores = linear(hidden.tanh(), attention.query.weight)
    weights = scores.flatten(1).softmax(1).view_as(scores)
    pairs = torch.cat(  # Eq. 11, as [B, I, 2, M + T]
        [
            crosses[:, :, None].expand(-1, -1, 2, -1),
            products[:, None].expand(-1, len(orders), -1, -1),
        ],
        dim=3,
    )
    values = (weights * pairs).sum((1, 2))

    *layers, output = (layer for layer in model.mlp if isinstance(layer, nn.Linear))  # Eq. 12
    for layer in layers:
        values = linear(values, layer.weight, layer.bias).relu()
    return linear(values, output.weight, output.bias).squeeze(1)
