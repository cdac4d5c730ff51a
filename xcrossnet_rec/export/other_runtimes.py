"""The same model for NVIDIA Triton, and its weights for PyTorch."""

import json
import shutil
import struct
from pathlib import Path

from safetensors.torch import save

from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.storage import replacing, write_text

TRITON_MODEL = "xcrossnet"
_HEADER_LENGTH = struct.Struct("<Q")


def write_triton(bundle: Path, repository: Path) -> Path:
    """Add the bundle to a model repository as its next version, whose folder is returned."""
    manifest, model = Manifest.read(bundle), repository / TRITON_MODEL
    versions = [int(path.name) for path in model.glob("*") if path.name.isdecimal()]
    version = model / str(max(versions, default=0) + 1)
    staged = model / ".staged"  # Triton takes only numbered folders for versions
    shutil.rmtree(staged, ignore_errors=True)
    shutil.copytree(bundle, staged)
    write_text(model / "config.pbtxt", _triton_config(manifest))
    return staged.rename(version)


def _triton_config(manifest: Manifest) -> str:
    lines = [f'name: "{TRITON_MODEL}"', 'backend: "onnxruntime"', "max_batch_size: 0"]
    for side, tensors in (("input", manifest.inputs), ("output", manifest.outputs)):
        for one in tensors:
            kind, dims = one.datatype.replace("BYTES", "STRING"), list(one.shape)
            lines.append(f'{side} {{ name: "{one.name}" data_type: TYPE_{kind} dims: {dims} }}')
    lines.append("instance_group { kind: KIND_CPU }")
    return "\n".join(lines) + "\n"


def write_safetensors(run: TrainedRun, file: Path) -> None:
    """`model.*` is the model's state dict, and `tables.NAME` each table, all unquantised.

    The library writes only what is in memory, so the tables are appended to what it makes.
    """
    state = {f"model.{key}": value.contiguous() for key, value in run.model.state_dict().items()}
    described = {"config": run.config.model, "layout": run.layout}
    metadata = {key: value.model_dump_json() for key, value in described.items()}
    dense = save(state, metadata | {"groups": json.dumps(run.model.groups), "format": "pt"})
    start = _HEADER_LENGTH.size + _HEADER_LENGTH.unpack_from(dense)[0]
    header, end = json.loads(dense[_HEADER_LENGTH.size : start]), len(dense) - start
    for name, table in run.tables.items():
        offsets = [end, end := end + 4 * table.rows * table.width]
        shape = [table.rows, table.width]
        header[f"tables.{name}"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(file) as scratch, scratch.open("wb") as out:
        out.write(_HEADER_LENGTH.pack(len(text)) + text + dense[start:])
        for table in run.tables.values():
            out.writelines(chunk.numpy().data for chunk in table.chunks())
