"""KKBox: plays joined with their songs and members."""

from types import MappingProxyType

import polars as pl

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.derive.adapters.base import Adapter, Side, SideFile
from xcrossnet_rec.data.derive.adapters.steps import as_number, look_up, sorted_by

_PLAY = ("msno", "song_id", "source_system_tab", "source_screen_name", "source_type")
_SONG = ("genre_ids", "artist_name", "language")
_MEMBER = ("city", "bd", "gender", "registered_via")
# Names in the song files have bars in place of commas, and a quote there is plain text.
_SONG_FILES = FormatConfig(quoted=False)

_AGE = as_number("bd")
_DERIVED = {
    "country": pl.col("isrc").str.head(2),
    "age_band": pl.when(_AGE.is_between(1, 95)).then((_AGE / 10).ceil().clip(upper_bound=7)),
}


class KKBox(Adapter):
    inputs = _PLAY
    label_inputs = ("target",)
    side_files = MappingProxyType(
        {
            "songs": SideFile("songs.csv", ("song_id", *_SONG), _SONG_FILES),
            "song_extra_info": SideFile("song_extra_info.csv", ("song_id", "isrc"), _SONG_FILES),
            "members": SideFile("members.csv", ("msno", *_MEMBER), FormatConfig()),
        }
    )

    def index(self, name: str, table: pl.DataFrame) -> pl.DataFrame:
        unquoted = table.select(pl.all().str.replace(r'^"(.*)"$', "$1"))
        return sorted_by(unquoted, table.columns[0], f"{name}.csv")

    def features(self, rows: pl.DataFrame, side: Side) -> pl.DataFrame:
        joined = rows.select(_PLAY)
        for table in side.values():
            joined = joined.hstack(look_up(rows[table.columns[0]], table))
        return joined.with_columns(**_DERIVED)

    def label(self, rows: pl.DataFrame, side: Side) -> pl.Series:
        return rows["target"].fill_null("")  # a null would drop the row without a word


class KKBoxBars(Adapter):
    """The BARS copy, which is joined already."""

    inputs = (*_PLAY, *_SONG, *_MEMBER, "isrc")
    label_inputs = ("label",)

    def features(self, rows: pl.DataFrame, side: Side) -> pl.DataFrame:
        return rows.select(*self.inputs, **_DERIVED)

    def label(self, rows: pl.DataFrame, side: Side) -> pl.Series:
        return rows["label"].fill_null("")
