"""Export: write a bundle beside its place, check it, and only then put it there."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from xcrossnet_rec import __version__
from xcrossnet_rec.bundle import replacement
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import (
    EXAMPLE,
    GRAPH,
    TABLES,
    VOCABULARY,
    Manifest,
    Precision,
    Tensor,
    graph_inputs,
)
from xcrossnet_rec.data.encoder import part_path, write_side_table
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export import checking
from xcrossnet_rec.export.encoding import GraphEncoder
from xcrossnet_rec.export.gate import Gate
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.export.network import translate
from xcrossnet_rec.export.other_runtimes import write_safetensors, write_triton
from xcrossnet_rec.export.tables import store_tables
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.scoring import evaluate
from xcrossnet_rec.storage import write_json


@dataclass(frozen=True)
class ExportReport:
    path: Path
    bundle_id: str
    bytes: int
    largest_difference: float
    """Between the bundle's probabilities and the run's."""
    checked_rows: int
    checked_source: str | None
    """None if the run's files are gone and no holdout was given: then the rows were made up."""
    quantization: checking.Quantization | None
    gate: Gate | None
    replaced: bool
    """Whether another bundle was there, which is now the previous one."""


def export_bundle(
    run: str | Path,
    out: str | Path,
    *,
    quantize: Literal["int8", "fp16"] | None = None,
    baseline: str | Path | None = None,
    holdout: Source | None = None,
    auc_margin: float = 0.002,
    calibration_margin: float = 0.05,
    triton: str | Path | None = None,
    safetensors: str | Path | None = None,
) -> ExportReport:
    """Turn a run into a bundle that scores raw rows. On any failure, `out` stays as it was.

    With a `baseline` model, raises `GateRefused` if the new one does worse on `holdout` by more
    than a margin. `triton` names a model repository to add it to, `safetensors` a weights file.
    """
    place = Path(out).resolve()
    if quantize not in (None, "int8", "fp16"):
        raise UserError(f"--quantize is int8 or fp16, not '{quantize}'.")
    if baseline is not None and holdout is None:
        raise UserError("--baseline needs --holdout: labelled rows that neither model trained on.")
    if not (auc_margin >= 0 and calibration_margin >= 0):
        raise UserError("--auc-margin and --calibration-margin must be 0 or more.")
    for other in filter(None, (triton, safetensors)):
        if Path(other).resolve().is_relative_to(place):
            raise UserError(f"{other} lies inside the bundle. Choose a place outside {out}.")
    replacement.require_replaceable(place)
    trained = TrainedRun(run)
    sample = checking.find_sample(trained, holdout)

    with replacement.staging(place) as staged:
        manifest = _write(trained, quantize or "fp32", staged)
        difference = checking.largest_difference(trained, Bundle(staged, threads=1), sample)
        quantization = gate = None
        if quantize:
            size = manifest.files[TABLES].bytes
            quantization = checking.quantization(trained, quantize, size, sample)
        if baseline is not None and holdout is not None:
            figures = (evaluate(staged, holdout), evaluate(baseline, holdout))
            gate = Gate(*figures, auc_margin, calibration_margin)
            gate.enforce()
        if safetensors:
            write_safetensors(trained, Path(safetensors))
        if triton:
            write_triton(staged, Path(triton))
        replaced = replacement.put_in_place(staged, place)
    return ExportReport(
        path=Path(out),
        bundle_id=manifest.id,
        bytes=sum(file.bytes for file in manifest.files.values()),
        largest_difference=difference,
        checked_rows=sample.rows.size,
        checked_source=sample.source,
        quantization=quantization,
        gate=gate,
        replaced=replaced,
    )


def _write(run: TrainedRun, precision: Precision, folder: Path) -> Manifest:
    encoder, metrics = run.encoder, run.metrics or {}
    outputs = _write_graph(run, precision, folder)
    write_json(folder / EXAMPLE, {"rows": checking.made_up_rows(encoder, 1)})
    for position, table in enumerate(encoder.side_tables.values()):
        write_side_table(part_path(folder, "side", position), table)
    libraries = {name: version(name) for name in ("torch", "onnx", "onnxruntime")}
    return Manifest.write(
        folder,
        run_id=run.checkpoint.id,
        model=run.config.model.name,
        precision=precision,
        inputs=[tensor for tensor, _ in graph_inputs(encoder.spec.reading)],
        outputs=outputs,
        reading=encoder.spec.reading,
        side_tables=encoder.spec.side_tables,
        metrics={split: metrics[split] for split in ("valid", "test") if split in metrics},
        versions={"xcrossnet-rec": __version__, **libraries},
    )


def _write_graph(run: TrainedRun, precision: Precision, folder: Path) -> list[Tensor]:
    """Write raw cells -> table rows -> the model -> probabilities, and describe its outputs."""
    network = translate(run.model, run.layout, run.config.model.name)
    graph = Graph()
    encoded = GraphEncoder(graph, run.encoder, folder / VOCABULARY)
    look_up = store_tables(graph, run.tables, precision, folder / TABLES)
    inputs = {"vectors": encoded.vectors(look_up)}
    if run.layout.dense:
        inputs["dense"] = encoded.dense()
    logits = graph.cast(graph.inline(network, inputs), np.float64)
    probability = graph.Sigmoid(graph.Add(logits, run.layout.logit_offset))

    graph.output(probability, np.float64, ["rows"], "probability")
    outputs = [Tensor(name="probability", datatype="FP64", shape=(-1,))]
    if columns := tuple(encoded.oov_columns):
        graph.output(encoded.oov(), np.float32, ["rows", len(columns)], "oov")
        outputs.append(
            Tensor(name="oov", datatype="FP32", shape=(-1, len(columns)), columns=columns)
        )
    onnx.save(graph.model(), folder / GRAPH)
    return outputs
