"""Cutting a graph into stages that run one after the other."""

from collections.abc import Iterator, Mapping, Sequence

import onnx


def stage(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """The part of `model` that makes `outputs` of `inputs`, any of which may be inner values.

    Inputs that it has no use for are left out.
    """
    given, needed = {value.name for value in inputs}, {value.name for value in outputs}
    nodes = []
    for node in reversed(model.graph.node):
        if any(name in needed and name not in given for name in node.output):
            nodes.append(node)
            needed.update(_reads(node))
    described = needed - given - {value.name for value in outputs}
    graph = onnx.helper.make_graph(
        nodes[::-1],
        model.graph.name,
        [value for value in inputs if value.name in needed],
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


def renamed(model: onnx.ModelProto, names: Mapping[str, str]) -> onnx.ModelProto:
    """With other names for some of its inputs."""
    for value in model.graph.input:
        if value.name in names:
            model.graph.node.insert(
                0, onnx.helper.make_node("Identity", [names[value.name]], [value.name])
            )
            value.name = names[value.name]
    return model


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and what its branches take from the graph around them."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)
