"""Define the `data.format` section, and the limits on what a file may hold."""

import codecs
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from xcrossnet_rec.migrations.reading import upgrade_format
from xcrossnet_rec.settings import Settings, Texts

MAX_COLUMNS = 10_000
MAX_LIST_LENGTH = 10_000
MAX_NESTING = 100
MAX_CELL_BYTES = 1_000_000
MAX_ROW_BYTES = 16 * 2**20
OF_THE_MODEL = {"verbatim_ids", "whole_seconds"}
"""The keys that say what cells mean to a model, and so hold for all its files."""
_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None", "\\N")


class FormatConfig(Settings):
    """How files are read."""

    type: Literal["auto", "text", "parquet", "jsonl", "orc", "arrow"] = "auto"
    """`auto` goes by the file's name, or where that says nothing by its first bytes."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """Tried first. Then whichever of the usual ones gives the expected columns."""
    names: Annotated[Texts, Field(max_length=MAX_COLUMNS)] = ()
    """The columns of text files that have no header, in order."""
    quoted: bool = True
    """Whether `"` quotes a cell. Switch it off for logs that hold stray quotes."""
    escaped: bool | None = None
    """Whether a quote in a quoted cell is `\\"`, as Spark writes it. Unset: as the file begins."""
    encoding: str = "utf-8"
    """The text encoding, such as `latin-1` or `utf-16`."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Unset: either, and a number such as `1,234` is refused as ambiguous."""
    missing: Texts = _MISSING
    """Cells that count as missing, beside empty ones."""
    optional: Annotated[Texts, Field(max_length=MAX_COLUMNS)] = ()
    """Columns that some files lack, such as one added later. There they count as missing."""
    bad_rows: Literal["refuse", "skip"] = "refuse"
    """`skip` leaves out, and counts, rows with the wrong number of cells or an unreadable one."""
    verbatim_ids: bool = False
    """Take ids and labels as written: `1.2345678E7` is not `12345678`, an accent's two Unicode
    forms differ, and so do JSON's `2.50` and `2.5`."""
    whole_seconds: bool = False
    """Cut times to the second, and let a pattern's `%Z` pass over a zone's name."""

    _upgraded = model_validator(mode="before")(upgrade_format)

    def of_other_files(self) -> "FormatConfig":
        """Return the format of files with a layout of their own, whose cells are spelled alike."""
        return FormatConfig(**self.model_dump(include={"missing", "decimal", *OF_THE_MODEL}))

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("no such text encoding. Try utf-8, latin-1 or utf-16") from None

    @field_validator("separator")
    @classmethod
    def _spelled_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator in ("\\t", "tab") else separator
