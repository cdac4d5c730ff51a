"""Text on its way to a terminal or a log, where a name or a cell must not act as a command."""

import logging
import unicodedata
from typing import Any

_JOINERS = "\N{ZERO WIDTH JOINER}\N{ZERO WIDTH NON-JOINER}"  # which some scripts are spelled with


def printable(text: str) -> str:
    """Spell out each control character, as in `\\x1b`, so that the text is one harmless line."""
    return text if text.isprintable() else "".join(map(_spelled, text))


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def echo(*texts: object, **options: Any) -> None:
    """`print`, with control characters spelled out. The linter allows no other."""
    print(*(printable_lines(str(text)) for text in texts), **options)


def printable_record(record: logging.LogRecord) -> bool:
    """A logger's filter that makes each message one harmless line."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


def _spelled(character: str) -> str:
    is_text = character.isprintable() or character in _JOINERS
    return (
        character if is_text or unicodedata.category(character) == "Zs" else repr(character)[1:-1]
    )


logging.getLogger("xcrossnet_rec").addFilter(printable_record)
