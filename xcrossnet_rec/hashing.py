"""Hash texts and draw seeded numbers, for whole arrays. Results are stored, so never change.

`text_keys` is the one identity of an id: vocabularies, joins, state and groups all go by it.
`murmur3` identifies nothing. It picks a hashed column's row, as ONNX Runtime can do too.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)
# Arrays of no axes, since NumPy would convert a scalar again in each call.
_30, _27, _31, _FIRST_ODD, _SECOND_ODD = (
    np.array(x, np.uint64) for x in (30, 27, 31, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_MASKS = {
    width: np.array([(1 << 8 * kept) - 1 for kept in range(width + 1)], f"u{width}")
    for width in (4, 8)
}
_LONG_BYTES, _MOST_REMEMBERED = 4096, 2**16
_IN_CACHE = 2**13  # numbers, whose temporary arrays stay in the processor's cache

Hash = Callable[[pa.Array], NDArray[Any]]


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    values = values + _GOLDEN
    values ^= values >> _30
    values *= _FIRST_ODD
    values ^= values >> _27
    values *= _SECOND_ODD
    return values ^ (values >> _31)


def _salt(*seeds: int) -> NDArray[np.uint64]:
    salt = np.zeros(1, np.uint64)
    for seed in seeds:
        salt = _mix(salt ^ np.uint64(seed % 2**64))
    return salt


def uniform(indices: NDArray[np.integer], *seeds: int) -> NDArray[np.float64]:
    """Draw from [0, 1), in a way that depends on the index and the seeds alone."""
    draws, salt = np.empty(indices.shape), _salt(*seeds)
    for at in (slice(x, x + _IN_CACHE) for x in range(0, len(indices), _IN_CACHE)):
        states = indices[at].astype(np.uint64) * _GOLDEN + salt
        draws[at] = (_mix(states) >> np.uint64(11)).view(np.int64) * 2.0**-53
    return draws


def permute(indices: NDArray[np.integer], size: int, *seeds: int) -> NDArray[np.int64]:
    """Find where a seeded permutation of `range(size)` sends `indices`, without building it.

    A Feistel network permutes the next power of four; results past `size` go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = _mix(np.add(_salt(*seeds), np.arange(4, dtype=np.uint64)))
    result = indices.astype(np.uint64)
    outside = np.arange(len(result))
    while len(outside):
        left, right = result[outside] >> half, result[outside] & mask
        for key in round_keys:
            left, right = right, left ^ (_mix(right ^ key) & mask)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


def key_range(part: int, parts: int) -> tuple[int, int]:
    """Return the lowest and the highest key of one of so many equal parts."""
    return (part << 64) // parts, ((part + 1) << 64) // parts - 1


def key_starts(parts: int) -> NDArray[np.uint64]:
    """Return the lowest key of each of so many equal parts."""
    return np.array([key_range(part, parts)[0] for part in range(parts)], np.uint64)


def _remembering_long_texts(hash: Hash) -> Hash:
    """Each word of the longest text is a step in Python, which every block would take again."""
    known: dict[bytes, Any] = {}

    @wraps(hash)
    def remembering(texts: pa.Array) -> NDArray[Any]:
        if texts.get_total_buffer_size() <= _LONG_BYTES or not len(texts):
            return hash(texts)
        if not (is_long := np.diff(_buffers(texts)[0]) > _LONG_BYTES).any():
            return hash(texts)
        names = {at: sha256(texts[at].as_buffer()).digest() for at in np.flatnonzero(is_long)}
        found = {at: key for at, name in names.items() if (key := known.get(name)) is not None}
        is_found = np.isin(np.arange(len(texts)), list(found))
        keys = hash(pc.if_else(is_found, "", texts))
        keys[is_found] = list(found.values())
        if len(known) > _MOST_REMEMBERED:
            known.clear()
        known.update({name: keys[at] for at, name in names.items()})
        return keys

    return remembering


@_remembering_long_texts
def text_keys(texts: pa.Array) -> NDArray[np.uint64]:
    """Give each text a 64-bit identity. Among 20M, the odds of any clash are 1 in 100,000."""
    lengths, words = _words(texts, np.uint64)
    keys = _mix(lengths.astype(np.uint64))
    for rows, word, _ in words:
        keys[rows] = _mix(keys[rows] ^ word)
    return keys


@_remembering_long_texts
def murmur3(texts: pa.Array) -> NDArray[np.uint32]:
    """Compute MurmurHash3 (x86, 32 bits, seed 0) of each text's UTF-8 bytes, unsigned.

    ONNX Runtime and scikit-learn compute the same, but neither takes an Arrow array.
    """

    def rotate(values: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
        return (values << np.uint32(bits)) | (values >> np.uint32(32 - bits))

    lengths, words = _words(texts, np.uint32)
    state = np.zeros(len(texts), np.uint32)
    for rows, word, left in words:
        mixed = state[rows] ^ (rotate(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593))
        stirred = rotate(mixed, 13) * np.uint32(5) + np.uint32(0xE6546B64)
        state[rows] = np.where(left >= 4, stirred, mixed)
    state ^= lengths.astype(np.uint32)
    state = (state ^ (state >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return state ^ (state >> np.uint32(16))


def _buffers(texts: pa.Array) -> tuple[NDArray[np.int64], pa.Buffer]:
    """Return the texts' offsets into their bytes, and those bytes."""
    if not isinstance(texts, pa.StringArray | pa.LargeStringArray):
        texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    size = 4 if isinstance(texts, pa.StringArray) else 8
    offsets = np.frombuffer(offsets, f"i{size}", len(texts) + 1, texts.offset * size)
    return offsets.astype(np.int64, copy=False), data


def _words(texts: pa.Array, dtype: Any) -> tuple[NDArray[np.int64], Iterator[tuple[Any, Any, Any]]]:
    """Return the texts' byte lengths, and their first words, second words and so on.

    Each step gives the rows that reach so far, their zero-padded word, and their bytes from it on.
    """
    width = np.dtype(dtype).itemsize
    if len(texts) == 0:
        return np.zeros(0, np.int64), iter(())
    offsets, data = _buffers(texts)
    padded = b"".join((memoryview(data)[offsets[0] : offsets[-1]], bytes(width)))
    word_at = np.ndarray(len(padded) - width + 1, dtype, padded, strides=(1,))
    lengths = offsets[1:] - offsets[:-1]

    def steps() -> Iterator[tuple[Any, Any, Any]]:
        rows = lengths.nonzero()[0]
        starts, left = offsets[rows] - offsets[0], lengths[rows]
        while len(rows):
            yield rows, word_at[starts] & _MASKS[width].take(left, mode="clip"), left
            if not len(longer := (left > width).nonzero()[0]):
                return
            rows, starts, left = rows[longer], starts[longer] + width, left[longer] - width

    return lengths, steps()
