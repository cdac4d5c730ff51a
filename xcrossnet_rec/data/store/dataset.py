"""A finished cache entry: the encoder, the encoded splits and their statistics."""

from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.vocabulary import History
from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.data.encoder import EncoderSpec, part_path
from xcrossnet_rec.data.store.cache import Lease
from xcrossnet_rec.data.store.shards import RecordFormat, Shard, Split
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import read_versioned

FORMAT_VERSION = 1
MANIFEST_FILE = "prepared.json"
PARENT_VALID = "parent_valid"


class ColumnStatistics(Settings):
    name: str
    kind: str
    table_rows: int
    missing_rate: float
    """In the training rows."""
    oov_rates: dict[str, float]
    """By split, the share of its values that have no row. Empty without a vocabulary."""


class ColumnDrift(Settings):
    """How the new training rows differ from those of the run in `train.init_from`."""

    name: str
    oov_rate: float | None
    """The share of the new values that the parent had no row for. None without a vocabulary."""
    missing_rate: float
    parent_missing_rate: float
    added: int
    """Values that got a row in the column's table."""
    evicted: int


class Statistics(Settings):
    columns: tuple[ColumnStatistics, ...]
    skipped_rows: int
    first_skipped: str | None
    """The place and fault of the first bad row."""
    negative_keep: float
    drift: tuple[ColumnDrift, ...] = ()


class StoredSplit(Settings):
    record: RecordFormat
    shards: tuple[Shard, ...]


class Manifest(Settings):
    """Written last, so that an entry without one is never used."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    splits: dict[str, StoredSplit]
    statistics: Statistics


class Prepared:
    """While this or one of its splits is alive, `prune` leaves the folder alone."""

    def __init__(self, path: Path) -> None:
        self._lease = Lease(path)
        if not (path / MANIFEST_FILE).exists():
            raise UserError(f"{path} holds no prepared data. Run `xcrossnet prepare` again.")
        header = read_versioned(path / MANIFEST_FILE, FORMAT_VERSION)
        manifest = Manifest.parse(header, f"{path / MANIFEST_FILE} is damaged, at manifest")
        self.path, self.encoder_path = path, path / "encoder"
        self._spec = EncoderSpec.load(self.encoder_path)
        self.layout = self._spec.layout
        self.fingerprint, self.statistics = manifest.fingerprint, manifest.statistics
        self.splits = {
            name: Split(path / "shards", stored.record, stored.shards, self._lease)
            for name, stored in manifest.splits.items()
        }
        """`train`, `valid`, and `test` if there is one."""
        if not all(split.is_whole() for split in self.splits.values()):
            raise UserError(f"The prepared data in {path} is damaged. Delete it and run again.")
        self.parent_valid = self.splits.pop(PARENT_VALID, None)
        """With `train.init_from`: the validation rows as the parent's encoder makes them."""

    @classmethod
    def open(cls, path: str | Path) -> Self:
        return cls(Path(path))

    def fresh_rows(self, table: str) -> NDArray[np.int64]:
        """With `train.init_from`: the table's rows, ascending, that stand for a new value.

        Every other row means what the parent's row of the same number meant. No table shrinks,
        and all rows past the parent's last are fresh.
        """
        if table not in self._spec.vocabularies:
            return np.zeros(0, np.int64)
        path = part_path(self.encoder_path, "history", self._spec.vocabularies.index(table))
        return History.load(path).fresh_rows.astype(np.int64)
