"""Migrate a bundle.

Versions 1 and 2 hold no fitted encoder and no numeric graph. Their `model.onnx` takes the tensors
that are documented for it, so they are presented as bundles whose `graph` is that
one. Version 2 also holds the same graph cut in three, which is carried along and never run.
"""

from collections.abc import Callable
from pathlib import Path

from xcrossnet_rec.migrations.encoder import upgrade_schema
from xcrossnet_rec.migrations.reading import with_whole_seconds
from xcrossnet_rec.storage import Header, StoredFormat

RETIRED_FILES = ("hasher.onnx", "encoder.onnx")
"""What only earlier bundles hold, and an export may therefore replace."""
_STANDALONE: Header = {"graph": "model.onnx", "network": [], "tables": {}}


def _from_version_1(header: Header) -> Header:
    return header | {"reading": upgrade_schema(header["reading"])}


FORMAT = StoredFormat(_from_version_1, with_whole_seconds)


def read_manifest(path: Path, check: Callable[[Header], None]) -> Header:
    """Return a manifest in today's form. `check` sees it first as it was stored."""
    header = FORMAT.read(path, check)
    kept = {k: v for k, v in header.items() if k not in ("hashed", "encoded")}
    return ({} if kept.get("network") else _STANDALONE) | kept
