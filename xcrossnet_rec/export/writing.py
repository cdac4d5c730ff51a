"""A run's files as a bundle."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_tensor_value_info as _info

from xcrossnet_rec import __version__
from xcrossnet_rec.bundle.manifest import (
    ENCODER,
    EXAMPLE,
    GRAPH,
    HASHER,
    NETWORK,
    OOV,
    Manifest,
    Precision,
    Tensor,
    graph_inputs,
)
from xcrossnet_rec.bundle.side_tables import write_side_tables
from xcrossnet_rec.data.popularity import POPULARITY_FILE
from xcrossnet_rec.export.checking import made_up_rows
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.export.inputs import GraphInputs
from xcrossnet_rec.export.speedups import gather_elements
from xcrossnet_rec.export.stages import renamed, stage
from xcrossnet_rec.models.registry import display_name
from xcrossnet_rec.runs.predictor import Predictor
from xcrossnet_rec.storage import write_json


def write_bundle(run: Predictor, precision: Precision, folder: Path) -> Manifest:
    encoder, metrics = run.encoder, run.metrics or {}
    tensors = _write_graphs(run, precision, folder)
    write_json(folder / EXAMPLE, {"rows": made_up_rows(encoder, 1)})
    if (encoder.folder / POPULARITY_FILE).exists():
        shutil.copyfile(encoder.folder / POPULARITY_FILE, folder / POPULARITY_FILE)
    libraries = {name: version(name) for name in ("torch", "onnx", "onnxruntime")}
    return Manifest.write(
        folder,
        run_id=run.id,
        model=display_name(run.config),
        precision=precision,
        inputs=[tensor for tensor, _ in graph_inputs(encoder.spec.reading)],
        reading=encoder.spec.reading,
        side_tables=write_side_tables(folder, encoder.side_tables),
        metrics={split: metrics[split] for split in ("valid", "test") if split in metrics},
        versions={"xcrossnet-rec": __version__, **libraries},
        **tensors,
    )


def _write_graphs(run: Predictor, precision: Precision, folder: Path) -> dict[str, Any]:
    """Write raw cells -> table rows -> the model -> predictions, whole and in stages."""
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

    whole, cuts = graph.model(), [info for _, info in inputs.cuts]
    gather_elements(whole)
    onnx.save(whole, folder / GRAPH)
    onnx.save(inputs.encoder.hasher(), folder / HASHER)
    encoder, hashed = _encoder_stage(whole, inputs.encoder.hashed, cuts)
    onnx.save(encoder, folder / ENCODER)
    result = _info(predictions, onnx.TensorProto.DOUBLE, ("rows", len(outcomes.tasks)))
    onnx.save(stage(whole, learner_reads, [result]), folder / NETWORK)
    return {"outputs": outputs, "hashed": hashed, "encoded": [one for one, _ in inputs.cuts]}


def _encoder_stage(
    whole: onnx.ModelProto, fingerprints: dict[str, str], cuts: list[onnx.ValueInfoProto]
) -> tuple[onnx.ModelProto, list[str]]:
    """Also the inputs of single cells that it takes as fingerprints, needing no more of them."""
    raw, hashed = list(whole.graph.input), {}
    for value in raw:
        if value.name in fingerprints and (width := value.type.tensor_type.shape.dim[1].dim_value):
            info = _info(fingerprints[value.name], onnx.TensorProto.INT64, ("rows", width))
            if value not in stage(whole, [*raw, info], cuts).graph.input:
                hashed[value.name] = info
    encoder = stage(whole, [*raw, *hashed.values()], cuts)
    return renamed(encoder, {info.name: name for name, info in hashed.items()}), list(hashed)
