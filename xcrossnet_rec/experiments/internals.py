"""Describe the inner workings of XCrossNet, FCN and the history encoders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from heapq import nlargest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.experiments.columns import describe_id
from xcrossnet_rec.layers.cross import DenseCross
from xcrossnet_rec.models.fcn import ECN
from xcrossnet_rec.models.xcrossnet import XCrossNet
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.tasks.base import Floats

Polynomial = dict[tuple[int, ...], float]  # a coefficient for each sorted tuple of dense values

_TERMS_KEPT = 2000  # at each layer, of a number that grows as M to the power of the depth
_FACTORS_KEPT = 50
_TERMS_SHOWN = 20


def internals(run: TrainedRun, rows: Rows, most_fields: int, task: int) -> dict[str, Any]:
    """Return the parts of an explanation that only this kind of model has."""
    network, found = run.model.network, {}
    if (shares := attention(run, rows)) is not None:
        found["attention"] = shares
    if isinstance(network, XCrossNet) and network.cross is not None:
        found["polynomial"] = _leading_terms(run, network.cross, rows, task)
    if isinstance(network, ECN):
        found["layers"] = _layer_weights(network, run.model.field_names, most_fields)
    return found


def attention(run: TrainedRun, rows: Rows) -> list[Any] | None:
    """Return XCrossNet's mean attention `[dense order, sparse order]`, if it has any."""
    if not isinstance(run.model.network, XCrossNet):
        return None
    shares = _extras(run, rows).get("attention")
    return None if shares is None else shares.mean(0).tolist()


def attended_items(run: TrainedRun, row: Rows) -> dict[str, list[dict[str, Any]]]:
    """List the items of each of a row's histories by weight. The newest has an `age` of 1."""
    extras, ids, found = _extras(run, row), row.ids_by_feature(), {}
    for at, sequence in enumerate(run.layout.sequences, len(run.layout.fields)):
        if (weights := extras.get(f"history/{sequence.name}")) is not None:
            items: list[dict[str, Any]] = [
                {
                    "item": describe_id(run.encoder, at, int(ids[at][-age])),
                    "age": age,
                    "weight": weights[0, -age].item(),
                }
                for age in range(1, len(ids[at]) + 1)
            ]
            found[sequence.name] = sorted(items, key=lambda item: -abs(item["weight"]))
    return found


@torch.no_grad()
def _extras(run: TrainedRun, rows: Rows) -> Mapping[str, Tensor]:
    return run.model.forward_inputs(run.inputs(rows)).extras


def expand(weight: Floats, bias: Floats, readout: Floats, scale: Floats) -> Polynomial:
    """Expand `sum_l readout[l] . C_l` as a polynomial in D, with `C_(l+1) = D (C_l . w_l) + b_l`.

    Where it grows too long, the terms that stay are those largest at the values `scale`.
    """

    def times(polynomial: Polynomial, linear: Floats, constant: float) -> Polynomial:
        product: Polynomial = defaultdict(float, {(): constant})
        factors = np.argsort(-np.abs(linear * scale))[:_FACTORS_KEPT].tolist()
        for term, coefficient in _largest(polynomial, scale, _TERMS_KEPT).items():
            for factor in factors:
                product[tuple(sorted((*term, factor)))] += coefficient * linear[factor]
        return product

    # C_l = D gate + offset, and the next gate is C_l . w_l.
    gate: Polynomial = {(): 1.0}
    total: Polynomial = defaultdict(float)
    for order, offset in enumerate([np.zeros_like(scale), *bias]):
        for term, coefficient in times(gate, readout[order], offset @ readout[order]).items():
            total[term] += coefficient
        if order < len(weight):
            gate = times(gate, weight[order], offset @ weight[order])
    return total


def _largest(polynomial: Polynomial, scale: Floats, count: int) -> Polynomial:
    sizes = scale.tolist()

    def size(term: tuple[int, ...]) -> float:
        return prod((sizes[factor] for factor in term), start=abs(polynomial[term]))

    return {term: polynomial[term] for term in nlargest(count, polynomial, key=size)}


def _leading_terms(
    run: TrainedRun, cross: DenseCross, rows: Rows, task: int
) -> list[dict[str, Any]]:
    """Find the products of two or more dense values that move the logit most, to first order."""
    dense = rows.dense.astype(np.float64)
    scale = np.sqrt(np.square(dense).mean(axis=0))
    weight, bias = (values.detach().double().numpy() for values in (cross.weight, cross.bias))
    polynomial = expand(weight, bias, _mean_slopes(run, cross, rows, task), scale)
    products = {term: value for term, value in polynomial.items() if len(term) > 1}
    terms: list[dict[str, Any]] = [
        {
            "columns": [run.layout.dense[factor] for factor in term],
            "coefficient": float(value),
            "size": float(abs(value) * dense[:, term].prod(axis=1).std()),
        }
        for term, value in _largest(products, scale, _TERMS_KEPT).items()
    ]
    return nlargest(_TERMS_SHOWN, terms, key=lambda term: term["size"])


def _mean_slopes(run: TrainedRun, cross: DenseCross, rows: Rows, task: int) -> Floats:
    """Average the logit's gradient in each order's values over the rows, as `[layers + 1, M]`."""
    nudge = torch.zeros(len(cross.bias) + 1, cross.bias.shape[1], requires_grad=True)
    hook = cross.register_forward_hook(
        lambda _module, _inputs, orders: orders._replace(biases=orders.biases + nudge)
    )
    with hook, torch.enable_grad():
        logits = run.model.forward_inputs(run.inputs(rows)).logits[:, task]
        (slopes,) = torch.autograd.grad(logits.mean(), nudge)
        return slopes.double().numpy()


def _layer_weights(network: ECN, names: Sequence[str], most_fields: int) -> list[dict[str, Any]]:
    layers = []
    for branch in network.branches:
        for number, weights in enumerate(network.field_weights(branch).detach().numpy(), 1):
            kept = np.sort(np.argsort(-(weights.sum(0) + weights.sum(1)))[:most_fields])
            apart = weights - np.diag(weights.diagonal())
            pair = np.unravel_index(apart.argmax(), apart.shape) if len(names) > 1 else ()
            layers.append(
                {
                    "name": f"{branch.upper()} layer {number}",
                    "fields": [names[at] for at in kept],
                    "weights": weights[np.ix_(kept, kept)].astype(float).round(6).tolist(),
                    "heaviest": [names[at] for at in pair],
                }
            )
    return layers
