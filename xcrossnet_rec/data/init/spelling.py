"""How a file spells missing values and decimals, where the defaults would not read it."""

from collections.abc import Sequence
from typing import Any

from xcrossnet_rec.columns.cells import matches
from xcrossnet_rec.columns.recognition import Cells
from xcrossnet_rec.config.format import FormatConfig

_MISSING_WORDS = ("?", "-", "--", ".", "na", "n/a", "nan", "null", "none", "nil", "missing")
_NUMBER = r"^[-+]?[\d.,]*\d([eE][-+]?\d+)?$"


def spelling_settings(columns: Sequence[Cells], format: FormatConfig) -> dict[str, Any]:
    marks = {"?" for cells in columns if cells.share(r"^\?$")}
    numeric = []
    for cells in columns:
        words = cells.present.filter(~matches(cells.present, _NUMBER))
        others = words[: len(_MISSING_WORDS)].to_pylist()
        if len(words) < len(cells.present) and all(one.lower() in _MISSING_WORDS for one in others):
            numeric.append(cells)
            marks.update(others)
    settings: dict[str, Any] = {"missing": (*format.missing, *sorted(marks))} if marks else {}
    if format.decimal is None and any(cells.share(",") for cells in numeric):
        decimals = [mark for mark in ",." if any(_is_decimal(mark, cells) for cells in numeric)]
        settings |= {"decimal": decimals[0]} if len(decimals) == 1 else {}
    return settings


def _is_decimal(mark: str, cells: Cells) -> bool:
    """Whether the mark stands anywhere that a thousands separator could not."""
    other = ".,".replace(mark, "")
    by_fraction = rf"\d*[{mark}](\d\d?|\d{{4,}})"
    by_whole_part = rf"(0|\d{{4,}}|\d{{1,3}}([{other}]\d{{3}})+)[{mark}]\d+"
    return cells.share(rf"^[-+]?({by_fraction}|{by_whole_part})$") > 0
