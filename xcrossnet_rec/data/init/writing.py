"""YAML with comments, in which any name or value from a user's file stays plain text."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import write_text

Key = tuple[str, ...]


def lines_of(values: Mapping[str, Any], comments: Mapping[Key, str], at: Key = ()) -> Iterator[str]:
    for key, value in values.items():
        line = f"{'  ' * len(at)}{_inline(key)}:"
        comment = "".join(filter(str.isprintable, comments.get((*at, key), "")))
        nests = isinstance(value, dict) and value and at != ("data", "columns")
        line += "" if nests else f" {_inline(value)}"
        if not at:
            yield ""
        yield f"{line:<42}  # {comment}" if comment else line
        if nests:
            yield from lines_of(value, comments, (*at, key))


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        if list(value) == ["kind"]:
            return str(value["kind"])
        return "{" + ", ".join(f"{_inline(key)}: {_inline(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    bare = not isinstance(value, str) or re.fullmatch(r"[A-Za-z_/][\w./-]*", value)
    text = yaml.safe_dump(value, default_style=None if bare else '"', allow_unicode=True, width=1e9)
    return text.removesuffix("...\n").strip()


def write_keeping_former(path: Path, text: str) -> Path | None:
    """Write `path`. A different file there may hold edits, so it is kept: returns its new name."""
    backup = None
    try:
        if path.exists() and (former := path.read_bytes()) != text.encode():
            names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
            backup = next(name for name in names if not name.exists())
            backup.write_bytes(former)
        write_text(path, text)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None
    return backup
