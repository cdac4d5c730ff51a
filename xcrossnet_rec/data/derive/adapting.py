"""Running an adapter: reading its side files, and passing blocks through it."""

from collections.abc import Mapping, Sequence
from glob import escape
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from xcrossnet_rec.cells import BadCells, distinct_categories
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.derive.adapters.registry import find_adapter
from xcrossnet_rec.data.read.blocks import Block, ReadRequest
from xcrossnet_rec.data.read.files import InputFile, list_files
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.errors import UserError


def find_side_files(data: DataConfig, train: Sequence[InputFile]) -> dict[str, list[InputFile]]:
    adapter = find_adapter(str(data.adapter))
    side_files = adapter.side_files
    for name in data.side_files.keys() - side_files.keys():
        raise UserError(f"data.side_files: there is no '{name}'. Known: {', '.join(side_files)}.")
    folders = dict.fromkeys(escape(file.name.rpartition("/")[0]) for file in train)
    found = {}
    for name, side in side_files.items():
        source = data.side_files.get(name) or [f"{folder}/{side.pattern}" for folder in folders]
        try:
            found[name] = list_files(source, side.format)
        except UserError as error:
            raise UserError(f"{error} Or say where it is, in data.side_files.{name}.") from None
        if name not in data.side_files:
            adapter.check_found([file.name for file in train], [file.name for file in found[name]])
    return found


def read_side_table(adapter_name: str, name: str, files: Sequence[InputFile]) -> pa.Table:
    adapter = find_adapter(adapter_name)
    side = adapter.side_files[name]
    frames = [pl.DataFrame(schema=dict.fromkeys(side.columns, pl.String))]
    for file in files:
        for pending in read_blocks(file, ReadRequest(side.format, side.columns)):
            block = pending()
            block.require(side.columns)
            frames.append(_text_frame(block, side.columns, side.format))
    return adapter.index(name, pl.concat(frames)).to_arrow(compat_level=pl.CompatLevel.oldest())


class Adapting:
    """An adapter with its side tables."""

    def __init__(self, name: str, side: Mapping[str, pa.Table]) -> None:
        self.name, self.adapter = name, find_adapter(name)
        self._side = {key: pl.DataFrame(table) for key, table in side.items()}

    @property
    def columns(self) -> tuple[str, ...]:
        return self.adapter.inputs + self.adapter.label_inputs + self.adapter.optional_inputs

    def apply(self, block: Block, format: FormatConfig, label: str | None) -> pa.Table:
        """The block's rows as the config's columns, with a `label` column if one is named."""
        block.require(self.adapter.inputs + (self.adapter.label_inputs if label else ()))
        present = [name for name in dict.fromkeys(self.columns) if name in block.table.column_names]
        rows = _text_frame(block, present, format)
        try:
            features = self.adapter.features(rows, self._side)
            if len(features) != len(rows):
                raise UserError(
                    f"The {self.name} adapter made {len(features):,} rows of {len(rows):,} in "
                    f"{block.origin}. Check its side files for repeated keys."
                )
            if label:
                features = features.with_columns(self.adapter.label(rows, self._side).alias(label))
        except pl.exceptions.PolarsError as error:
            cause = str(error).splitlines()[0]
            raise UserError(
                f"{block.origin} is not in {self.name}'s raw layout: {cause}"
            ) from error
        return features.to_arrow(compat_level=pl.CompatLevel.oldest())


def _text_frame(block: Block, names: Sequence[str], format: FormatConfig) -> pl.DataFrame:
    columns: dict[str, Any] = {}
    for name in names:
        try:
            texts, codes = distinct_categories(block.table[name], format)
        except BadCells as fault:
            place = f"{block.origin}, {block.locate(int(fault.rows.argmax()))}, column '{name}'"
            raise UserError(f"{place}: the cell {fault.reason}. {fault.fix}") from None
        columns[name] = pc.if_else(pc.equal(texts, ""), None, texts).take(codes)
    return pl.DataFrame(pa.table(columns))
