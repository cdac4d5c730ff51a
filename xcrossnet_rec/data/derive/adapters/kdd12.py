"""KDD Cup 2012, track 2: search ads joined with their users' profiles."""

from types import MappingProxyType

import polars as pl

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.derive.adapters.base import Adapter, Side, SideFile
from xcrossnet_rec.data.derive.adapters.steps import as_number, label_where, look_up, sorted_by
from xcrossnet_rec.errors import UserError

_PROFILE = ("UserID", "Gender", "Age")


class Kdd12(Adapter):
    inputs = (
        *("DisplayURL", "AdID", "AdvertiserID", "Depth", "Position"),
        *("QueryID", "KeywordID", "TitleID", "DescriptionID", "UserID"),
    )
    label_inputs = ("Click",)
    optional_inputs = ("Impression",)
    side_files = MappingProxyType(
        {"profiles": SideFile("userid_profile.txt", _PROFILE, FormatConfig(names=_PROFILE))}
    )

    def index(self, name: str, table: pl.DataFrame) -> pl.DataFrame:
        try:  # as text, the profiles of tens of millions of users would take gigabytes
            table = table.cast({"UserID": pl.UInt32, "Gender": pl.UInt8, "Age": pl.UInt8})
        except pl.exceptions.InvalidOperationError as error:
            cause = str(error).splitlines()[0]
            raise UserError(f"userid_profile.txt should hold whole numbers: {cause}") from None
        return sorted_by(table.filter(pl.col("UserID") != 0), "UserID", "userid_profile.txt")

    def features(self, rows: pl.DataFrame, side: Side) -> pl.DataFrame:
        profiles = look_up(rows["UserID"].cast(pl.UInt32, strict=False), side["profiles"])
        return rows.drop("Click", strict=False).hstack(profiles)

    def label(self, rows: pl.DataFrame, side: Side) -> pl.Series:
        clicks = as_number("Click")
        return rows.select(label_where(clicks > 0, valid=clicks >= 0, cell="Click"))[:, 0]
