"""From a file, folder, glob or URL to the files that it names."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.core import url_to_fs

from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.errors import UserError

Source = str | Path | Sequence[str | Path]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
_TYPES = {".parquet": "parquet", ".pq": "parquet"} | dict.fromkeys(
    (".jsonl", ".ndjson", ".json"), "jsonl"
)
_UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".xz", ".rar", ".xls", ".xlsx")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class InputFile:
    name: str  # a local path or a URL, as messages show it
    type: str  # text, parquet or jsonl
    compression: str | None
    partitions: dict[str, str]  # the columns that folders named `key=value` stand for
    system: Any  # fsspec's file system
    path: str  # within `system`

    @property
    def is_local(self) -> bool:
        return "file" in self.system.protocol

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The stored bytes. A failure to read them, at any time in the block, is a `UserError`."""
        try:
            with pa.OSFile(self.path) if self.is_local else self.system.open(self.path) as file:
                yield file
        except Exception as error:
            # Each object store has errors of its own.
            foreign = not (self.is_local or isinstance(error, UserError))
            if not (foreign or isinstance(error, OSError | pa.ArrowException)):
                raise
            raise UserError(
                f"Cannot read {self.name} as {self.compression or self.type}: {error}. "
                "Check that the file is whole, and that its name or data.format.type says "
                "what it holds."
            ) from error


def list_files(source: Source, format: FormatConfig) -> list[InputFile]:
    """The files in natural order, without the hidden and `_SUCCESS` files that writers leave."""
    patterns = [source] if isinstance(source, str | Path) else source
    files = [file for pattern in patterns for file in _expand(str(pattern), format)]
    if not files:
        raise UserError("The list of input files is empty. Name at least one.")
    return files


def _expand(pattern: str, format: FormatConfig) -> Iterator[InputFile]:
    try:
        system, root = url_to_fs(pattern, use_listings_cache=False)
        literal = system.exists(root) or not has_magic(root)
        base = root if literal else re.split(r"/[^/]*[*?\[]", root)[0]
        matches = [root] if literal else system.glob(root)
        paths = {path for match in matches for path in _walk(system, match)}
    except ImportError as error:
        raise UserError(f"Cannot open {pattern}: {error}. Install it with pip.") from None
    except Exception as error:  # each object store has errors of its own
        raise UserError(f"Cannot list {pattern}: {error}") from error
    paths = {path for path in paths if not _is_hidden(path.removeprefix(base))}
    if not paths:
        raise UserError(f"There is no file at {pattern}. Check the path.")
    for path in sorted(paths, key=_natural_order):
        name = path if "file" in system.protocol else system.unstrip_protocol(path)
        suffixes = [suffix.lower() for suffix in PurePosixPath(path).suffixes]
        compression = _COMPRESSIONS.get(suffixes[-1]) if suffixes else None
        suffix = "".join(suffixes[-2:-1] if compression else suffixes[-1:])
        if suffix in _UNREADABLE:
            raise UserError(f"{name} is a {suffix} file. Unpack it, or save it as CSV or Parquet.")
        kind = _TYPES.get(suffix, "text") if format.type == "auto" else format.type
        folders = (folder.partition("=") for folder in path.split("/")[:-1] if "=" in folder)
        partitions = {
            unquote(key): "" if value == _NULL_PARTITION else unquote(value)
            for key, _, value in folders
        }
        yield InputFile(name, kind, compression, partitions, system, path)


def _walk(system: Any, path: str) -> list[str]:
    if not system.isdir(path):
        return [path] if system.exists(path) else []
    if "file" not in system.protocol:
        return [found for found in system.find(path) if not found.endswith("/")]
    # fsspec would pass over linked files and folders without a word.
    return [f"{at}/{name}" for at, _, names in os.walk(path, followlinks=True) for name in names]


def _is_hidden(relative_path: str) -> bool:
    return any(
        part.startswith((".", "_")) and "=" not in part for part in relative_path.split("/")[1:]
    )


def _natural_order(path: str) -> tuple[list[Any], str]:
    """Puts day_2 before day_10."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], path
