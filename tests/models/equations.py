"""Each layer's equations for one row, as plain loops. They share only parameters with the code.

`fields` is a list of N vectors.
"""

from itertools import combinations

import torch


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def affine(linear, values):
    outputs = torch.stack([(row * values).sum() for row in linear.weight])
    return outputs if linear.bias is None else outputs + linear.bias


def softmax(scores):
    return [score.exp() / sum(other.exp() for other in scores) for score in scores]


def layer_norm(norm, values):
    centred = values - values.mean()
    return centred / (centred.square().mean() + norm.eps).sqrt() * norm.weight + norm.bias


def mlp(layers, values, output=True):
    """XCrossNet's Eq. 12, before the sigmoid."""
    linears = [layer for layer in layers if isinstance(layer, torch.nn.Linear)]
    for linear in linears[:-1] if output else linears:
        values = affine(linear, values).clamp(min=0)
    return affine(linears[-1], values)[0] if output else values


def dense_cross(layer, dense):
    """Eq. 1, with the M x M matrix that the code never forms."""
    orders = [dense]
    for weight, bias in zip(layer.weight, layer.bias, strict=True):
        orders.append(torch.outer(dense, orders[-1]) @ weight + bias)
    return torch.stack(orders)


def product(layer, fields):
    """Eq. 9, and the double sum on the left of Eq. 8."""
    first, second = [], []
    for weights, theta in zip(layer.first_order.weight, layer.theta, strict=True):
        by_field = weights.chunk(len(fields))
        first.append(sum(dot(w, e) for w, e in zip(by_field, fields, strict=True)))
        second.append(
            sum(
                theta[i] * theta[j] * dot(fields[i], fields[j])
                for i in range(len(fields))
                for j in range(len(fields))
            )
        )
    return torch.stack([torch.stack(first), torch.stack(second)])


def cross_attention(layer, dense_orders, sparse_orders):
    """Eq. 10 and 11."""
    pairs = [(c, p) for c in dense_orders for p in sparse_orders]
    scores = [
        dot(
            layer.query.weight[0],
            (affine(layer.from_dense, c) + affine(layer.from_sparse, p)).tanh(),
        )
        for c, p in pairs
    ]
    weights = softmax(scores)
    pooled = sum(weight * torch.cat(pair) for weight, pair in zip(weights, pairs, strict=True))
    return pooled, torch.stack(weights).view(len(dense_orders), len(sparse_orders))


def inner_products(fields):
    return torch.stack([dot(a, b) for a, b in combinations(fields, 2)])


def pair_products(fields):
    return [a * b for a, b in combinations(fields, 2)]


def field_aware(fields):
    vector = {}
    for i, row in enumerate(fields):
        others = [j for j in range(len(fields)) if j != i]
        vector |= {(i, j): part for j, part in zip(others, row.chunk(len(others)), strict=True)}
    return torch.stack(
        [vector[i, j] * vector[j, i] for i, j in combinations(range(len(fields)), 2)]
    )


def pair_attention(layer, fields):
    products = pair_products(fields)
    scores = [dot(layer.query.weight[0], affine(layer.hidden, p).clamp(min=0)) for p in products]
    weights = softmax([score / layer.temperature for score in scores])
    return dot(weights, products), torch.stack(weights)


def vector_cross(layer, first):
    last = first
    for weight, bias in zip(layer.weight, layer.bias, strict=True):
        last = torch.outer(first, last) @ weight + bias + last
    return last


def matrix_cross(layer, first):
    last = first
    for linear in layer.layers:
        if isinstance(linear, torch.nn.Sequential):
            last = first * affine(linear[1], affine(linear[0], last)) + last
        else:
            last = first * affine(linear, last) + last
    return last


def micro_networks(layer, fields):
    hidden = torch.stack(
        [
            torch.cat([a, b, a * b]) @ layer.first[pair] + layer.first_bias[pair, 0]
            for pair, (a, b) in enumerate(combinations(fields, 2))
        ]
    )
    if layer.norm is not None:
        hidden = layer_norm(layer.norm, hidden)
    return torch.stack(
        [
            values.clamp(min=0) @ layer.second[pair] + layer.second_bias[pair, 0]
            for pair, values in enumerate(hidden)
        ]
    )


def compressed_interaction(layer, fields):
    last, pooled = fields, []
    for linear in layer.layers:
        products = [a * b for a in last for b in fields]
        last = [dot(weights, products) for weights in linear.weight]
        pooled += [vector.sum() for vector in last]
    return torch.stack(pooled)


def _slide(weights, series, padding):
    """One filter along one series, with zeros beyond its ends."""
    padded = [0] * padding + list(series) + [0] * padding
    width = len(weights)
    return torch.stack(
        [dot(weights, padded[at : at + width]) for at in range(len(padded) - width + 1)]
    )


def pooled_convolutions(layer, fields):
    depth, dim, outputs = len(layer.convolutions), len(fields[0]), []
    for k in range(dim):
        maps = [torch.stack([field[k] for field in fields])]
        for i, convolution in enumerate(layer.convolutions, start=1):
            p = 3 if i == depth else int((1 - (i / depth) ** (depth - i)) * len(fields))
            filters, biases = convolution.weight.chunk(dim)[k], convolution.bias.chunk(dim)[k]
            pooled = []
            for weights, bias in zip(filters, biases, strict=True):
                parts = zip(weights, maps, strict=True)
                series = bias + sum(_slide(w, values, len(w) - 1) for w, values in parts)
                least = sorted(series.tolist())[-p]
                pooled.append(series[series >= least].tanh())
            maps = pooled
        outputs += maps
    return torch.cat(outputs)


def feature_generation(layer, fields):
    maps, dim, generated = [torch.stack(fields)], len(fields[0]), []
    for (convolution, *_), (_, linear, *_) in zip(
        layer.convolutions, layer.recombinations, strict=True
    ):
        pooled = []
        for weights, bias in zip(convolution.weight[..., 0], convolution.bias, strict=True):
            columns = [
                sum(_slide(w, m[:, k], len(w) // 2) for w, m in zip(weights, maps, strict=True))
                for k in range(dim)
            ]
            activated = (torch.stack(columns, dim=1) + bias).tanh()
            pooled.append(torch.stack([two.amax(0) for two in activated.split(2)]))
        maps = pooled
        generated += affine(linear, torch.stack(maps).flatten()).tanh().split(dim)
    return torch.stack(generated)


def group_interaction(layer, fields, members):
    outputs = []
    for chosen in members:
        weighted = [w * field for w, field in zip(layer.weight, fields, strict=True)]
        total = dot(chosen, weighted)
        powers = dot(chosen, [vector**layer.order for vector in weighted])
        outputs.append(total if layer.order == 1 else (total**layer.order - powers).sum())
    return torch.stack(outputs, dim=-1).flatten()


def masked_cross_network(network, heads):
    logits = []
    for first in heads:
        last = first
        for layer in network.layers:
            c = affine(layer.project, last)
            gate = torch.cat([c, c * layer_norm(layer.layer_norm, c).clamp(min=0)]) + layer.bias
            last = (last if network.exponential else first) * gate + last
        logits.append(affine(network.output, last)[0])
    return sum(logits) / len(logits)


def self_attention(layer, fields):
    query, key, value, residual = layer.project.weight.chunk(4)
    outputs = []
    for field in fields:
        heads = []
        for q, k, v in zip(*(w.chunk(layer.heads) for w in (query, key, value)), strict=True):
            weights = softmax([dot(q @ field, k @ other) for other in fields])
            heads.append(dot(weights, [v @ other for other in fields]))
        outputs.append((torch.cat(heads) + residual @ field).clamp(min=0))
    return torch.stack(outputs)


def bilinear_fusion(layer, first, second):
    heads = len(layer.weight)
    parts = zip(first.chunk(heads), layer.weight, second.chunk(heads), strict=True)
    bilinear = sum(dot(x, weight @ y) for x, weight, y in parts)
    return affine(layer.linear, torch.cat([first, second]))[0] + bilinear


def numeric_embedding(layer, dense):
    """Straight lines between evenly spaced knots on [-3, 3], measured from the point for zero."""

    def point(steps, value):
        position = (value.clamp(-3, 3) + 3) / 6 * len(steps)
        whole = min(int(position.detach()), len(steps) - 1)
        return steps[:whole].sum(0) + (position - whole) * steps[whole]

    return torch.stack(
        [point(steps, x) - point(steps, 0 * x) for steps, x in zip(layer.steps, dense, strict=True)]
    )


def assert_equal_by_rows(module, inputs, batched, one_row):
    """Values, and gradients of inputs and parameters, agree in float64 at random parameters."""
    module.double()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.5)
    inputs = [values.double().requires_grad_() for values in inputs]

    def as_tuple(outputs):
        return outputs if isinstance(outputs, tuple) else (outputs,)

    actual = as_tuple(batched(*inputs))
    rows = [as_tuple(one_row(*row)) for row in zip(*inputs, strict=True)]
    expected = tuple(torch.stack(outputs) for outputs in zip(*rows, strict=True))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)

    upstream = [torch.randn_like(outputs) for outputs in actual]
    leaves = [*inputs, *module.parameters()]
    gradients = [
        torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
        for outputs in (actual, expected)
    ]
    assert any(gradient.any() for gradient in gradients[1])
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-10)
