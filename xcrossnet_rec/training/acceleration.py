"""Apply `train.compile` and `train.precision`, with torch alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def compile_dense(function: Callable[..., Any], as_cuda_graph: bool) -> Callable[..., Any]:
    """`function`, compiled for each shape that it meets, to be called once a step.

    A step of a few thousand rows is spent launching kernels, unless they are replayed as a CUDA
    graph. Each call then overwrites the results of the one before.
    """
    mode = "reduce-overhead" if as_cuda_graph else None
    compiled = torch.compile(function, mode=mode, dynamic=False)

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
