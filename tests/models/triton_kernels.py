"""Try the GPU's kernels with no GPU: python -m tests.models.triton_kernels interpret|compile

Triton chooses between the two as it is imported, so each needs a process of its own.
"""

import os
import sys
from importlib import import_module
from itertools import product

import torch

from xcrossnet_rec.layers import fused

# Rows, dense orders, sparse orders and width. Some fill a tile, and some spill over or fall short.
SIZES = [(1, 1, 1, 1), (5, 2, 1, 3), (9, 7, 2, 256), (37, 3, 2, 65), (3, 2, 2, 1100)]


def interpret(kernels):
    for sizes in SIZES:
        fused.check(kernels, torch.device("cpu"), sizes)
        print("equal", sizes)


def compile(kernels):
    import triton
    from triton.backends.compiler import GPUTarget

    constants = kernels.constants(orders=7, sparse_orders=2, size=256)
    both = kernels.forward_kernel, kernels.backward_kernel
    for kernel, (architecture, activations) in product(both, [(80, "*fp32"), (90, "*bf16")]):
        special = dict.fromkeys(("dense", "sparse", "to_dense", "to_sparse"), activations)
        special |= {"rows": "i32"} | dict.fromkeys(constants, "constexpr")
        signature = {name: special.get(name, "*fp32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
        assert built.asm["cubin"]
        print("built", built.name, architecture)


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = str(int(sys.argv[1] == "interpret"))
    sys.path += sys.argv[2:]  # where Triton is
    job = {"interpret": interpret, "compile": compile}[sys.argv[1]]
    job(import_module("xcrossnet_rec.layers.fused.cuda"))
