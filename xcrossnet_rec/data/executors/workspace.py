"""The files that blocks hand one another: in a shared folder, or in an object store."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from fsspec.core import url_to_fs

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.storage import replacing


def copies_folder() -> Path:
    """Where this machine keeps its copies of an object store's files: under `TMPDIR`."""
    folder = Path(tempfile.gettempdir(), f"xcrossnet-copies-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


@dataclass(frozen=True)
class Workspace:
    """A name must always stand for the same content, since a machine downloads it only once."""

    location: str
    """An absolute folder, or a URL."""
    local: str | None = None
    """The folder for this machine's copies, in place of `copies_folder()`."""

    def __truediv__(self, name: str) -> "Workspace":
        return Workspace(self._url(name), self.local)

    @property
    def is_remote(self) -> bool:
        return "://" in self.location

    @property
    def folder(self) -> Path:
        """Where the files, or this machine's copies of them, lie."""
        if not self.is_remote:
            return Path(self.location)
        scheme, _, path = self.location.partition("://")
        copies = Path(self.local).expanduser() if self.local else copies_folder()
        return copies.joinpath(scheme, *path.replace("..", "%2E%2E").split("/"))

    def read(self, name: str) -> Path:
        """A local path that holds the file."""
        path = self.folder / name
        if self.is_remote and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with locked(lock := path.with_name(f".{path.name}.lock")):  # one download for all ranks
                if not path.exists():
                    with replacing(path) as scratch, self._store(name) as (system, key):
                        system.get_file(key, str(scratch))
                lock.unlink(missing_ok=True)
        return path

    @contextmanager
    def open(self, name: str) -> Iterator[Any]:
        """A seekable file, of which only the parts that are read are downloaded."""
        if not self.is_remote or (self.folder / name).exists():
            yield pa.memory_map(str(self.folder / name))  # left open: what was read points into it
            return
        with self._store(name) as (system, key), system.open(key, cache_type="none") as file:
            yield pa.PythonFile(file, "r")

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Yield a local path to write. If the block succeeds, the file appears whole."""
        path = self.folder / name
        if not self.is_remote:
            with replacing(path) as scratch:
                yield scratch
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        # No copy is kept: a worker's disk need not hold all that it has written.
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            yield (scratch := Path(folder, path.name))
            with self._store(name) as (system, key):
                system.put_file(str(scratch), key)

    def exists(self, name: str) -> bool:
        if not self.is_remote:
            return (self.folder / name).exists()
        with self._store(name) as (system, key):
            with suppress(FileNotFoundError):  # `exists` would take a refusal for an absence
                return bool(system.info(key))
            return False

    def names(self) -> list[str]:
        """Every whole file's name, at any depth."""
        if not self.is_remote:
            files = (path for path in self.folder.rglob("[!.]*") if path.is_file())
            return sorted(str(path.relative_to(self.folder)) for path in files)
        with self._store("") as (system, key):
            return sorted(found.removeprefix(key).lstrip("/") for found in system.find(key))

    def remove(self) -> None:
        self.forget()
        if self.is_remote:
            with self._store("") as (system, key), suppress(FileNotFoundError):
                system.rm(key, recursive=True)
        else:
            shutil.rmtree(self.folder, ignore_errors=True)

    def forget(self) -> None:
        """Drop this machine's copies."""
        if self.is_remote:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _url(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @contextmanager
    def _store(self, name: str) -> Iterator[tuple[Any, str]]:
        try:
            yield url_to_fs(self._url(name), use_listings_cache=False)
        except (ImportError, UserError):
            raise
        except Exception as error:  # each object store has errors of its own
            raise UserError(
                f"Cannot use {self._url(name)}: {error!r}. Check that the bucket exists, and that "
                "every node has credentials for it. What was finished is kept."
            ) from error
