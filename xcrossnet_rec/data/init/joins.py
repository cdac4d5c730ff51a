"""Find the key by which a side table joins the log, and decide its columns' kinds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.columns.recognition import Cells, Holds, words_of
from xcrossnet_rec.columns.registry import holds
from xcrossnet_rec.config.derive import JoinConfig
from xcrossnet_rec.data.init.draft import Draft, decide_alone, spelled_columns
from xcrossnet_rec.data.init.header_detection import column_named
from xcrossnet_rec.data.init.sampling import read_sample
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import list_files
from xcrossnet_rec.errors import UserError

Key = list[tuple[Cells, Cells]]
"""The log's columns, each with the side table's that it must equal."""

_WIDEST_KEY, _MOST_SHARED = 3, 8


def add_join(draft: Draft, files: Any, given: JoinConfig | None = None) -> None:
    """Add the table to `data.joins`, and its columns to the draft. A `given` one has its key."""
    inherited = {"type": "auto", "names": ()}
    format = (given and given.format) or draft.given.format.model_copy(update=inherited)
    listed = list_files(files, format)
    sample = read_sample(listed, format, [*(given.file_key if given else ()), *draft.cells])
    side, spelling = spelled_columns(sample, format, draft.given)
    format, origin = format.model_copy(update=spelling), listed[0].name
    stem = "_".join(words_of(PurePosixPath(str(files)).name.partition(".")[0]))
    decisions = {
        name: decide_alone(cells, format, draft.given, sample.header.types)
        for name, cells in side.items()
    }
    if given:
        ours = [
            draft.cells[column_named(one, list(draft.cells), "key", "The log")] for one in given.key
        ]
        theirs = [
            side[column_named(one, list(side), "file_key", origin)]
            for one in given.file_key or given.key
        ]
        key, as_of = list(zip(ours, theirs, strict=True)), given.as_of
    else:
        times = [side[name] for name, one in decisions.items() if holds(one) is Holds.TIME]
        key, as_of = _find_key(draft, list(side.values()), times, stem, origin)
    rows = _matches(key)
    used = {as_of, *(theirs.name for _, theirs in key)}
    brought = [_by_log_row(cells, rows) for name, cells in side.items() if name not in used]
    known = {plain_name(name): cells for name, cells in draft.cells.items()}
    brought = [one for one in brought if not _repeats(one, known.get(plain_name(one.name)), rows)]
    clashes = any(plain_name(cells.name) in known for cells in brought)
    prefix = given.prefix if given else f"{stem or 'side'}_" * clashes
    for cells in brought:
        if plain_name(name := prefix + cells.name) in known:
            continue
        draft.cells[name], draft.joined_by[name] = replace(cells, name=name), key[0][0].name
        draft.formats[name], draft.decisions[name] = format, decisions[cells.name]
        if name in draft.given.columns:
            draft.decisions[name] = decide_alone(draft.cells[name], format, draft.given, {})
    for cells, _ in key:
        if holds(draft.decisions[cells.name]) is Holds.AMOUNT:
            reason = f"{len(cells.present):,} values, a join's key"
            draft.revise(cells.name, {"kind": "category"}, reason)

    names, file_names = ([cells.name for cells in one] for one in zip(*key, strict=True))
    join = {"files": files, "key": names, "as_of": as_of, "prefix": prefix}
    if [*map(plain_name, names)] != [*map(plain_name, file_names)]:
        join["file_key"] = file_names
    marks = spelling.keys() & {"decimal", "missing"}
    differs = any(getattr(draft.format, mark) != getattr(format, mark) for mark in marks)
    if differs or draft.format.decimal == ",":
        join["format"] = format.model_dump(mode="json", exclude_defaults=True)
    stated = given.model_dump(mode="json", exclude_unset=True) if given else {}
    draft.data.setdefault("joins", []).append(
        {k: v for k, v in join.items() if v or k == "format"} | stated
    )
    share = f"{'at least ' * bool(sample.extent)}{(rows >= 0).mean():.1%}"
    draft.findings[f"Join {len(draft.data['joins'])}"] = (
        f"{origin} by {', '.join(map(repr, names))}{f' as of {as_of!r}' * bool(as_of)}, which "
        f"matches {share} of the sampled rows"
    )
    if not sample.extent and (rows >= 0).mean() < 0.5:
        draft.warnings.append(f"{origin} matches only {share} of the log's rows. Check its key.")


def _find_key(
    draft: Draft, side: list[Cells], times: list[Cells], stem: str, origin: str
) -> tuple[Key, str | None]:
    """Find the narrowest unique key, if need be with a time, that matches the most rows."""
    # Fractions and lists are no keys.
    filled = (one for one in draft.cells.values() if len(one.present))
    columns = [one for one in filled if one.share(r"^\[|^-?\d*\.\d") < 0.5]
    pairs = [(a, b) for a in columns for b in side if plain_name(a.name) == plain_name(b.name)]
    pairs += [(a, b) for a in columns for b in side if (a, b) not in pairs and _are_kin(a, b, stem)]
    repeated = None
    for as_of in (None, *times):
        usable = [pair for pair in pairs if pair[1] is not as_of][:_MOST_SHARED]
        for width in range(1, _WIDEST_KEY + 1):
            keys = [
                list(key) for key in combinations(usable, width) if (_matches(list(key)) >= 0).any()
            ]
            repeated = repeated or next(iter(keys), None)
            unique = [key for key in keys if _is_unique([theirs for _, theirs in key], as_of)]
            if unique:
                best = max(unique, key=lambda key: (_matches(key) >= 0).mean())
                return best, as_of.name if as_of else None
    example = "'data.joins=[{files: FILE, key: LOG_COLUMN, file_key: ITS_COLUMN}]'"
    if repeated:
        raise UserError(
            f"{origin} has several rows for some values of {repeated[0][1].name!r}. Keep one row "
            "for each, or add a column with the time from which each row holds."
        )
    raise UserError(
        f"No column of {origin} has the name and the values of one in the log: its own are "
        f"{', '.join(repr(one.name[:30]) for one in side[:20])}. In place of --join, add {example}."
    )


def _are_kin(ours: Cells, theirs: Cells, stem: str) -> bool:
    """Match names as `user_id` matches `UserID`, `user`, and the `id` of users.csv."""

    def bare(name: str) -> str:
        return "".join(words_of(name)).removesuffix("id").removesuffix("s")

    is_id = theirs.words == ["id"]
    names = [*map(bare, [stem, *stem.split("_")])] if is_id else [bare(theirs.name)]
    return bool(bare(ours.name)) and bare(ours.name) in names


def _spelled(columns: Sequence[Cells]) -> pa.Array:
    """Spell each row's key as one text, or null if a part of it is missing."""
    parts = [
        pc.if_else(one.counts > 0, one.texts.cast(pa.string()), None).take(one.codes)
        for one in columns
    ]
    return pc.binary_join_element_wise(*parts, "\x1f")


def _is_unique(key: list[Cells], as_of: Cells | None) -> bool:
    texts = _spelled([*key, as_of] if as_of else key).drop_null()
    return len(texts.unique()) == len(texts)


def _matches(key: Key) -> NDArray[np.int64]:
    """Find the side table's row for each of the log's, or -1."""
    ours, theirs = (_spelled(columns) for columns in zip(*key, strict=True))
    return np.asarray(pc.index_in(ours, theirs, skip_nulls=True).fill_null(-1))


def _by_log_row(cells: Cells, rows: NDArray[np.int64]) -> Cells:
    texts = pa.concat_arrays([cells.texts.take(cells.codes), pa.array([""], cells.texts.type)])
    encoded = texts.dictionary_encode()
    return replace(cells, texts=encoded.dictionary, codes=encoded.indices.to_numpy()[rows])


def _repeats(cells: Cells, other: Cells | None, rows: NDArray[np.int64]) -> bool:
    """Tell whether the log has the same column already."""
    if other is None or not (rows >= 0).any():
        return False
    ours, theirs = (
        one.texts.cast(pa.string()).take(one.codes[rows >= 0]) for one in (cells, other)
    )
    return bool(np.asarray(pc.equal(ours, theirs)).mean() > 0.99)
