"""A run's files as a bundle."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from xcrossnet_rec import __version__
from xcrossnet_rec.bundle.manifest import (
    ENCODER,
    EXAMPLE,
    GRAPH,
    NETWORK,
    OOV,
    Manifest,
    Precision,
    Tensor,
    graph_inputs,
)
from xcrossnet_rec.bundle.side_tables import write_side_tables
from xcrossnet_rec.export.checking import made_up_rows
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.export.inputs import GraphInputs
from xcrossnet_rec.export.stages import stage
from xcrossnet_rec.runs.predictor import Predictor
from xcrossnet_rec.storage import write_json


def write_bundle(run: Predictor, precision: Precision, folder: Path) -> Manifest:
    encoder, metrics = run.encoder, run.metrics or {}
    tensors = _write_graphs(run, precision, folder)
    write_json(folder / EXAMPLE, {"rows": made_up_rows(encoder, 1)})
    libraries = {name: version(name) for name in ("torch", "onnx", "onnxruntime")}
    return Manifest.write(
        folder,
        run_id=run.id,
        model=run.config.model.name,
        precision=precision,
        inputs=[tensor for tensor, _ in graph_inputs(encoder.spec.reading)],
        reading=encoder.spec.reading,
        side_tables=write_side_tables(folder, encoder.side_tables),
        metrics={split: metrics[split] for split in ("valid", "test") if split in metrics},
        versions={"xcrossnet-rec": __version__, **libraries},
        **tensors,
    )


def _write_graphs(run: Predictor, precision: Precision, folder: Path) -> dict[str, Any]:
    """Write raw cells -> table rows -> the model -> predictions, whole and in two halves."""
    graph, outcomes = Graph(), run.layout.outcomes
    inputs = GraphInputs(graph, run.encoder, precision, folder)
    predictions = outcomes.predict_in(graph, graph.cast(run.to_graph(graph, inputs), np.float64))
    learner_reads = [info for _, info in inputs.cuts]

    outputs = []
    for name, task in outcomes.outputs.items():
        graph.output(graph.Gather(predictions, task, axis=1), np.float64, ["rows"], name)
        outputs.append(Tensor(name=name, datatype="FP64", shape=(-1,)))
    if columns := inputs.oov_columns:
        inputs.oov()
        graph.proto.output.append(inputs.cuts[-1][1])
        outputs.append(Tensor(name=OOV, datatype="FP32", shape=(-1, len(columns)), columns=columns))

    whole, shape = graph.model(), ["rows", len(outcomes.tasks)]
    result = onnx.helper.make_tensor_value_info(predictions, onnx.TensorProto.DOUBLE, shape)
    onnx.save(whole, folder / GRAPH)
    onnx.save(stage(whole, whole.graph.input, [info for _, info in inputs.cuts]), folder / ENCODER)
    onnx.save(stage(whole, learner_reads, [result]), folder / NETWORK)
    return {"outputs": outputs, "encoded": [encoded for encoded, _ in inputs.cuts]}
