"""The kernels for a GPU, in Triton. A program takes a few whole rows, and works in float32.

Sums over rows are left in parts for torch to add, since atomic additions come in no fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from xcrossnet_rec.layers.fused import Terms

_TILE_VALUES = 1024  # eight to a thread, so that the backward pass keeps its tiles in registers


def forward(terms: Terms) -> Tensor:
    scores = terms.query.new_empty(*terms.scales.shape, len(terms.sparse))
    _launch(forward_kernel, terms, scores)
    return scores


def backward(terms: Terms, gradient: Tensor) -> Terms:
    programs, _ = _tiling(terms)
    scales = torch.empty_like(gradient)
    dense, sparse = torch.empty_like(terms.dense), torch.empty_like(terms.sparse)
    offsets = gradient.new_empty(programs * len(sparse), *terms.offsets.shape)
    query = gradient.new_empty(programs, len(terms.query))
    _launch(backward_kernel, terms, gradient, scales, dense, sparse, offsets, query)
    return Terms(scales.sum(2), dense, sparse, offsets.sum(0), query.sum(0))


def constants(orders: int, sparse_orders: int, size: int) -> dict[str, int]:
    """Choose what a kernel is compiled for. A tile is `[ROWS, WIDTH]`, both powers of two."""
    width = triton.next_power_of_2(size)
    tile = {"ROWS": max(1, _TILE_VALUES // width), "WIDTH": width}
    return {"ORDERS": orders, "SPARSE_ORDERS": sparse_orders, "SIZE": size} | tile


def _tiling(terms: Terms) -> tuple[int, dict[str, int]]:
    fixed = constants(len(terms.offsets), len(terms.sparse), len(terms.query))
    return triton.cdiv(len(terms.dense), fixed["ROWS"]), fixed


def _launch(kernel: Any, terms: Terms, *others: Tensor) -> None:
    programs, fixed = _tiling(terms)
    with torch.cuda.device_of(terms.query):
        kernel[(programs,)](*terms, *others, len(terms.dense), **fixed)


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def forward_kernel(
    scales, dense, sparse, offsets, query, scores, rows,
    ORDERS: tl.constexpr, SPARSE_ORDERS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    b = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    z = tl.arange(0, WIDTH)[None, :]
    is_row, is_column = b < rows, z < SIZE
    row, q = _load(dense + b * SIZE + z, is_row & is_column), _load(query + z, is_column)
    for j in range(SPARSE_ORDERS):
        order = _load(sparse + (j * rows + b) * SIZE + z, is_row & is_column)
        for i in range(ORDERS):
            scale = _load(scales + b * ORDERS + i, is_row)
            hidden = _tanh(scale * row + _load(offsets + i * SIZE + z, is_column) + order)
            score = tl.sum(q * hidden, 1, keep_dims=True)
            tl.store(scores + (b * ORDERS + i) * SPARSE_ORDERS + j, score, is_row)


@triton.jit
def backward_kernel(
    scales, dense, sparse, offsets, query, gradient,
    to_scales, to_dense, to_sparse, to_offsets, to_query, rows,
    ORDERS: tl.constexpr, SPARSE_ORDERS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    b, z = program * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    is_row, is_column = b < rows, z < SIZE
    row, q = _load(dense + b * SIZE + z, is_row & is_column), _load(query + z, is_column)
    to_row, to_q = tl.zeros_like(row), tl.zeros_like(row)
    for j in range(SPARSE_ORDERS):
        place = (j * rows + b) * SIZE + z
        order, to_order = _load(sparse + place, is_row & is_column), tl.zeros_like(row)
        for i in range(ORDERS):
            pair = (b * ORDERS + i) * SPARSE_ORDERS + j
            scale, weight = _load(scales + b * ORDERS + i, is_row), _load(gradient + pair, is_row)
            hidden = _tanh(scale * row + _load(offsets + i * SIZE + z, is_column) + order)
            slope = weight * q * (1 - hidden * hidden)
            to_q += weight * hidden
            to_row += scale * slope
            to_order += slope
            tl.store(to_scales + pair, tl.sum(row * slope, 1, keep_dims=True), is_row)
            part = ((program * SPARSE_ORDERS + j) * ORDERS + i) * SIZE + z
            tl.store(to_offsets + part, tl.sum(slope, 0, keep_dims=True), is_column)
        tl.store(to_sparse + place, to_order, is_row & is_column)
    tl.store(to_dense + b * SIZE + z, to_row, is_row & is_column)
    tl.store(to_query + program * SIZE + z, tl.sum(to_q, 0, keep_dims=True), is_column)
