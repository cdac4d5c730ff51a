"""Keep the form in which prepared data has always been hashed, so stored fingerprints hold."""

from collections.abc import Collection, Mapping
from typing import Any

from xcrossnet_rec.storage import Header

# The order in which version 1 hashed each section's keys. Newer keys follow, by name.
_FIRST_KEYS = {
    "data": "format adapter label positive negative weight group columns scale fill clip buckets "
    "bins min_count max_size hash_size missing_is_oov frequency_dense max_waiting split "
    "negative_sampling chunk_mb",
    "format": "type separator names quoted encoding decimal missing bad_rows",
    "split": "by valid test seed time time_format",
    "negative_sampling": "keep positive_rate splits correct",
    "column": "kind source scale fill buckets bins min_count max_size hash_size table pooling "
    "separator max_length parts format",
}


def hashed_settings(
    data: Header, redundant: Mapping[str, Collection[str]], has_times: bool, has_parent: bool
) -> list[Any]:
    """Spell the keys of `data` that are not at their defaults, as they are hashed.

    `redundant` holds each column's keys that only repeat what it would take from `data`.
    """
    data, format = dict(data), dict(data.get("format", {}))
    # Times were once cut to the second, so it is their fractions that make other data.
    if not format.pop("whole_seconds", False) and has_times:
        format["fractions"] = True
    if data.pop("repeats", "merge") == "merge" and (has_times or has_parent):  # likewise
        data["distinct"] = True
    is_first = bool(format.get("verbatim_ids")) and data.get("oov_frequency") == "counted"
    if is_first:  # the leading 1 stands for these two, and version 1 counted redundant keys
        del format["verbatim_ids"], data["oov_frequency"]
    data.pop("format", None)
    if format:
        data["format"] = format
    columns = {}
    for name, keys in redundant.items():
        kept = {k: v for k, v in data["columns"][name].items() if is_first or k not in keys}
        columns[name] = _in_order("column", kept)
    if columns:
        data["columns"] = data["columns"] | columns
    return [1 if is_first else 2, _in_order("data", data)]


def hashed_type(group: str, type: str) -> str:
    """Count a parent encoder's Arrow files as text, as version 1 did, which knew no such type."""
    return "text" if (group, type) == ("parent", "arrow") else type


def _in_order(section: str, values: Header) -> Header:
    first = [key for key in _FIRST_KEYS[section].split() if key in values]
    ordered = {key: values[key] for key in [*first, *sorted(values.keys() - first)]}
    nested = ordered.keys() & _FIRST_KEYS.keys() if section == "data" else ()
    return ordered | {key: _in_order(key, ordered[key]) for key in nested}
