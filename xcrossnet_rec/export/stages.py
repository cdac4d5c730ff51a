"""Cutting a graph into stages that run one after the other."""

from collections.abc import Iterator, Sequence

import onnx


def stage(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """The part of `model` that makes `outputs` of `inputs`, any of which may be inner values."""
    given, needed = {value.name for value in inputs}, {value.name for value in outputs}
    nodes = []
    for node in reversed(model.graph.node):
        if not (needed - given if given & set(node.output) else needed).isdisjoint(node.output):
            nodes.append(node)
            needed.update(_reads(node))
    described = needed - given - {value.name for value in outputs}
    graph = onnx.helper.make_graph(
        nodes[::-1],
        model.graph.name,
        inputs,
        outputs,
        [tensor for tensor in model.graph.initializer if tensor.name in needed],
        value_info=[value for value in model.graph.value_info if value.name in described],
    )
    return onnx.helper.make_model(
        graph,
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
    )


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and what its branches take from the graph around them."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
