"""Steps that several adapters take."""

import polars as pl

from xcrossnet_rec.errors import UserError


def sorted_by(table: pl.DataFrame, key: str, origin: str) -> pl.DataFrame:
    """A side table in the order that `look_up` needs, with one row for each key."""
    table = table.drop_nulls(key).unique().sort(key)
    repeated = table[key].filter(table[key] == table[key].shift())
    if len(repeated):
        raise UserError(f"{origin} has different rows for {key} {repeated[0]!r}. Keep one of them.")
    if table.is_empty():
        raise UserError(f"{origin} holds no rows. Download it again.")
    return table


def look_up(keys: pl.Series, table: pl.DataFrame) -> pl.DataFrame:
    """The table's other columns at each key, and nulls where it lacks the key.

    A binary search, since a join would hash the whole table again for every block of rows.
    """
    known = table[keys.name]
    found = table[known.search_sorted(keys).clip(upper_bound=len(table) - 1)]
    return found.select(pl.when(pl.col(keys.name) == keys).then(pl.exclude(keys.name)))


def label_where(positive: pl.Expr, *, valid: pl.Expr, cell: str) -> pl.Expr:
    """`true` or `false`, or for a row that is not `valid`, text that is refused as a label."""
    refused = pl.lit(f"{cell} ") + pl.col(cell).fill_null("missing")
    return pl.when(valid).then(positive.cast(pl.String)).otherwise(refused)


def as_number(name: str) -> pl.Expr:
    """Null where the cell is not a number."""
    return pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False)
