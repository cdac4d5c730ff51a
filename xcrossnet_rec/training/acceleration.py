"""`train.compile` and `train.precision`, which need torch alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def compile_dense(model: nn.Module, device: torch.device) -> Callable[..., Any]:
    """`model`'s forward pass, compiled, to be called once a step.

    On a GPU it is replayed as a CUDA graph, since a step of a few thousand rows is otherwise
    spent launching kernels. Each call then overwrites the results of the one before.
    """
    mode = "reduce-overhead" if device.type == "cuda" else None
    compiled = torch.compile(model, mode=mode)

    def forward(*inputs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*inputs)

    return forward


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Let a GPU's matrix products and convolutions round to TF32, unless `precision` is fp32."""
    # Once `fp32_precision` is set, reading `allow_tf32` raises, and the compiler still reads it.
    matmul = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn  # a module that replaces itself with an object
    former = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"
    matmul.allow_tf32 = cudnn.allow_tf32 = precision != "fp32"
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = former
