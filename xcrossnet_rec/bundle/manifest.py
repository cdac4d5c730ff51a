"""What a bundle holds, as its manifest.json records it."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.data.popularity import POPULARITY_FILE
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.migrations.bundle import FORMAT
from xcrossnet_rec.settings import Settings

MANIFEST, GRAPH, EXAMPLE = "manifest.json", "model.onnx", "example.json"
STAGES = HASHER, ENCODER, NETWORK = "hasher.onnx", "encoder.onnx", "network.onnx"  # GRAPH, cut up
EXTERNAL_DATA = TABLES, VOCABULARY, WEIGHTS = "tables.bin", "vocabulary.bin", "weights.bin"
OOV = "oov"
DATATYPES: dict[str, np.dtype[Any]] = {
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BYTES": np.dtype(object),
}

_TYPE_ORDER = {"FP32": 0, "BYTES": 1, "FP64": 2}

Precision = Literal["fp32", "fp16", "int8"]


def side_file(position: int | str) -> str:
    return f"side-{position}.arrow"


def is_bundle_file(name: str) -> bool:
    is_side_table = re.fullmatch(r"side-\d+\.arrow", name) is not None
    named = (MANIFEST, GRAPH, *STAGES, EXAMPLE, *EXTERNAL_DATA, POPULARITY_FILE)
    return is_side_table or name in named


class Tensor(Settings):
    """One of the graph's inputs or outputs."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    """-1 is any size."""
    columns: tuple[str, ...] = ()


class Encoded(Settings):
    """A tensor that passes from the encoder to the network."""

    name: str
    features: tuple[tuple[str, ...], ...]
    """Those that decide each place on axis 1, or one entry for the whole tensor."""
    is_history: bool = False
    """Its length varies, and one row of it may serve all the rows of the other tensors."""


def graph_inputs(schema: Schema) -> list[tuple[Tensor, list[Column]]]:
    """The graph's inputs, and the columns in each. The shared ones come first."""
    inputs: dict[str, list[Column]] = {}
    for one in sorted(schema.inputs, key=lambda c: (c.width is not None, _TYPE_ORDER[c.datatype])):
        taken = sum(columns[0].tensor == one.tensor for columns in inputs.values())
        inputs.setdefault(f"{one.tensor}_{taken}" if one.width else one.tensor, []).append(one)
    return [(_tensor(name, columns), columns) for name, columns in inputs.items()]


def _tensor(name: str, columns: list[Column]) -> Tensor:
    shape, sources = (-1, columns[0].width or len(columns)), tuple(one.source for one in columns)
    return Tensor(name=name, datatype=columns[0].datatype, shape=shape, columns=sources)


class StoredFile(Settings):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), bytes=file.tell())


class Manifest(Settings):
    format_version: int = FORMAT.version
    id: str
    """A digest of all the other keys, and so of the whole bundle."""
    run_id: str
    """A digest of the checkpoint that it was made from."""
    model: str
    precision: Precision
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    hashed: tuple[str, ...]
    """The inputs that the encoder takes as the hasher's fingerprints, and not as text."""
    encoded: tuple[Encoded, ...]
    reading: Schema
    """The columns, and how files and cells are read."""
    side_tables: tuple[str, ...]
    metrics: dict[str, Any]
    """The run's, by split."""
    versions: dict[str, str]
    files: dict[str, StoredFile]

    @property
    def oov_columns(self) -> tuple[str, ...]:
        return self.outputs[-1].columns

    @property
    def side_files(self) -> dict[str, str]:
        return {name: side_file(at) for at, name in enumerate(self.side_tables)}

    @classmethod
    def write(cls, folder: Path, known: Mapping[str, StoredFile] = {}, **keys: Any) -> Self:
        """Describe the files that are in `folder`. Those that are `known` are not read again."""
        paths = sorted(path for path in folder.iterdir() if path.name != MANIFEST)
        files = {path.name: known.get(path.name) or StoredFile.of(path) for path in paths}
        header = cls(id="", files=files, **keys).model_dump(mode="json")
        header["id"] = _digest(header)
        FORMAT.write(folder / MANIFEST, header)
        return cls.parse(header)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.is_file():
            raise UserError(
                f"{folder} is not a bundle: it holds no {MANIFEST}. `xcrossnet export` makes one."
            )

        def check(stored: dict[str, Any]) -> None:
            if stored.get("id") != _digest(stored):
                raise damaged(folder, f"{MANIFEST} was changed")

        manifest = cls.parse(FORMAT.read(path, check), f"{path} is damaged, at manifest")
        if not all(map(is_bundle_file, manifest.files)) or GRAPH not in manifest.files:
            raise damaged(folder, f"{MANIFEST} lists the wrong files")
        return manifest

    def verify(self, folder: Path, names: Iterable[str] | None = None) -> None:
        """Check the named files, or all, against their checksums."""
        for name in self.files if names is None else names:
            if not (folder / name).is_file():
                raise damaged(folder, f"{name} is missing")
            self._compare(folder, name, StoredFile.of(folder / name))

    def contents(self, folder: Path, name: str) -> bytes:
        """A file's bytes, checked."""
        if name not in self.files or not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        data = (folder / name).read_bytes()
        found = StoredFile(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
        self._compare(folder, name, found)
        return data

    def _compare(self, folder: Path, name: str, found: StoredFile) -> None:
        stated = self.files[name]
        if found.bytes != stated.bytes:
            raise damaged(folder, f"{name} has {found.bytes:,} bytes, not {stated.bytes:,}")
        if found != stated:
            raise damaged(folder, f"{name} does not match its checksum")


def damaged(folder: Path, cause: str) -> DamagedFile:
    return DamagedFile(f"The bundle {folder} is damaged: {cause}. Copy or export it again.")


def _digest(header: dict[str, Any]) -> str:
    text = json.dumps(header | {"id": ""}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
