"""A linear layer that keeps a CPU's matrix products at full speed, whatever its widths."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# MKL loses up to half its speed when the rows that it writes are no multiple of 8 values long,
# and few widths here are: Criteo's 13 + 26 * 20 is 533.
_ALIGNMENT = 8
_SMALLEST_WIDTH = 64  # below it, padding costs what it saves


def is_eager_cpu(values: Tensor) -> bool:
    """Whether forms written for the CPU apply. GPUs, compilers and autocast get the equations."""
    return (
        not torch.compiler.is_compiling() and values.is_cpu and not torch.is_autocast_enabled("cpu")
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, whose result may have gaps between its rows."""
    is_ragged = any(width % _ALIGNMENT for width in weight.shape)
    if not (is_eager_cpu(inputs) and is_ragged and min(weight.shape) >= _SMALLEST_WIDTH):
        return functional.linear(inputs, weight, bias)
    if inputs.ndim == 2:
        return _AlignedLinear.apply(inputs, weight, bias)
    outputs = _AlignedLinear.apply(inputs.reshape(-1, weight.shape[1]), weight, bias)
    return outputs.view(*inputs.shape[:-1], len(weight))


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _AlignedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        padded = functional.linear(inputs, _pad(weight, 0), None if bias is None else _pad(bias, 0))
        return padded[:, : len(weight)].detach()  # autograd forbids changing a view in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight, for_bias = context.needs_input_grad
        padded, width = _pad(weight, 1), weight.shape[1]
        room = padded.new_empty(padded.shape)[:, :width]
        return (
            (gradient @ padded)[:, :width] if for_inputs else None,
            torch.mm(gradient.T, inputs, out=room) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _pad(values: Tensor, dim: int) -> Tensor:
    """Append zeros along `dim`, up to the next aligned size."""
    missing = -values.shape[dim] % _ALIGNMENT
    later = (0, 0) * (values.ndim - 1 - dim)
    return functional.pad(values, (*later, 0, missing)) if missing else values
