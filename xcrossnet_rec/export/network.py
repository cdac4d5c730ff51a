"""The dense part of a model, translated to ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn

from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export.graph import OPSET
from xcrossnet_rec.export.speedups import speed_up
from xcrossnet_rec.models.base import Model


class _Logits(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, vectors: Tensor, dense: Tensor | None = None) -> Tensor:
        """`[B, N, the groups' widths together]` and `[B, M]`, unless M is 0, to `[B]`."""
        groups = self.model.groups
        parts = vectors.split(list(groups.values()), dim=2) if len(groups) > 1 else [vectors]
        dense = vectors[:, 0, :0] if dense is None else dense
        return self.model(dense, dict(zip(groups, parts, strict=True))).logits


def translate(model: Model, layout: Layout, name: str) -> onnx.ModelProto:
    """A graph from `vectors` and, if there are dense values, `dense` to the logits."""
    example_rows = 3  # torch would take 0 or 1 for a fixed size
    inputs = {"vectors": torch.zeros(example_rows, len(layout.fields), sum(model.groups.values()))}
    if layout.dense:
        inputs["dense"] = torch.zeros(example_rows, len(layout.dense))
    rows = torch.export.Dim("rows")
    try:
        with _quiet():
            program = torch.onnx.export(
                _Logits(model).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                dynamic_shapes=[{0: rows}] * len(inputs),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"The model '{name}' cannot be exported to ONNX: {cause}\nIts forward must pass "
            "torch.export for any number of rows, so it may not branch on a tensor's values."
        ) from error
    assert program is not None
    proto = program.model_proto
    for part in (*proto.graph.node, *proto.graph.value_info, *proto.graph.initializer):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    speed_up(proto)
    return proto


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torch's own deprecations, and of libraries that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
