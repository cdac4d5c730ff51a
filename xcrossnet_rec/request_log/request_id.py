"""Make request ids that say when the request was, and until when its events are joined.

So any worker on any machine can date an event and file it beside its request, with no lookup.
"""

import os
import struct
from contextlib import suppress
from typing import Any, NamedTuple, Self
from zlib import crc32

_PARTS = struct.Struct(">qI8s")


class RequestId(NamedTuple):
    micros: int
    """The time of its rows: the context's, or else the clock's."""
    closes: int
    """The second, by the clock, at which its window closes."""
    salt: bytes

    @classmethod
    def new(cls, micros: int, closes: int) -> Self:
        return cls(micros, closes, os.urandom(8))

    @classmethod
    def parse(cls, text: Any) -> Self | None:
        """Return None for anything else, such as the ids of a user's own system."""
        if isinstance(text, str) and len(text) == 2 * _PARTS.size + 8:
            with suppress(ValueError, struct.error):
                found = cls(*_PARTS.unpack(bytes.fromhex(text[:-8])))
                return found if str(found) == text and abs(found.micros) < 2**57 else None
        return None

    def __str__(self) -> str:
        packed = _PARTS.pack(*self)
        return f"{packed.hex()}{crc32(packed):08x}"
