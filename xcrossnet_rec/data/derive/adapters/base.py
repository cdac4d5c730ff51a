"""What an adapter is: the step from a benchmark's raw rows to the columns that its config names.

Every frame that an adapter is given holds canonical text: trimmed, `7.0` as `7`, null where
missing. It may return columns of any type, lists included.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import polars as pl

from xcrossnet_rec.cells.format import FormatConfig

Side = Mapping[str, pl.DataFrame]


@dataclass(frozen=True)
class SideFile:
    """A table that is read whole, once. It travels with the encoder, so scoring needs no file."""

    pattern: str
    """Its name as downloaded, or a glob, looked for beside each file of `data.train`."""
    columns: tuple[str, ...]
    format: FormatConfig


class Adapter:
    inputs: ClassVar[tuple[str, ...]]
    """The raw columns that `features` needs. Their layout is the config's `data.format`."""
    label_inputs: ClassVar[tuple[str, ...]] = ()
    """Further raw columns that `label` needs. A file to be scored may lack them."""
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    """Raw columns that are passed on where a file has them."""
    other_layouts: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """What a file with no header may hold in place of `data.format.names`."""
    side_files: ClassVar[Mapping[str, SideFile]] = {}

    def check_found(self, train: Sequence[str], found: Sequence[str]) -> None:
        """Refuse the side files that a pattern `found`, if they do not cover those of `train`."""

    def index(self, name: str, table: pl.DataFrame) -> pl.DataFrame:
        """Reduce a side file to what `features` and `label` join with."""
        return table

    def features(self, rows: pl.DataFrame, side: Side) -> pl.DataFrame:
        """The columns that `data.columns` names, for the same rows in the same order."""
        raise NotImplementedError

    def label(self, rows: pl.DataFrame, side: Side) -> pl.Series:
        """Each row's label, such as a boolean.

        Null drops a row from training and evaluation, but never from prediction. Any other
        value that is not a label, such as the raw text of a bad cell, is reported with its line.
        """
        raise NotImplementedError
