"""Split raw text into words in ONNX operators, by the rules of `cells.words`."""

from functools import cache
from typing import Any

from xcrossnet_rec.cells.words import FOLDED_BELOW, MAX_CHARACTERS, UNSPACED, folded
from xcrossnet_rec.export.graph import Graph, texts

_KEPT = "\x01"  # which no character folds to
_END = 2**62


def words(graph: Graph, cells: str) -> str:
    """Turn texts `[B, L]` into each row's words `[B, W]`, in order, with empty text among them."""
    # The space gives every text a token, without which there would be no last axis.
    spaced = graph.StringConcat(graph.Reshape(cells, [-1]), texts(" "))
    characters = graph.Slice(_tokens(graph, spaced, separators=[""]), [0], [MAX_CHARACTERS], [1])
    changes = _folding()
    lower = graph.LabelEncoder(
        characters,
        keys_strings=[*changes],
        values_strings=[*changes.values()],
        default_string=_KEPT,
    )
    lower = graph.Where(graph.Equal(lower, texts(_KEPT)), characters, lower)
    plain = graph.StringConcat(_joined(graph, lower), texts(" "))
    tokens = _tokens(graph, plain, tokenexp=f"[^ {UNSPACED}]+|[ {UNSPACED}]")
    padded = graph.Concat(_blanks(graph, tokens), tokens, _blanks(graph, tokens), axis=1)
    unspaced = graph.RegexFullMatch(padded, pattern=f"[{UNSPACED}]")
    before, own, after = (
        graph.Slice(unspaced, [start], [stop], [1]) for start, stop in ((0, -2), (1, -1), (2, _END))
    )
    pairs = graph.StringConcat(tokens, graph.Slice(padded, [2], [_END], [1]))
    alone = graph.Where(graph.And(own, before), texts(""), tokens)
    found = graph.Where(graph.And(own, after), pairs, alone)
    found = graph.Where(graph.Equal(found, texts(" ")), texts(""), found)
    return str(graph.Reshape(found, graph.Concat(graph.Shape(cells, end=1), [-1], axis=0)))


@cache
def _folding() -> dict[str, str]:
    characters = (chr(code) for code in range(1, FOLDED_BELOW) if not 0xD800 <= code < 0xE000)
    return {one: lower for one in characters if (lower := folded(one)) != one}


def _tokens(graph: Graph, cells: str, **rule: Any) -> str:
    return str(graph.Tokenizer(cells, mark=0, mincharnum=1, pad_value="", **rule))


def _blanks(graph: Graph, rows: str) -> str:
    """Return empty texts `[N, 1]`."""
    return str(graph.Expand(texts(""), graph.Concat(graph.Shape(rows, end=1), [1], axis=0)))


def _joined(graph: Graph, parts: str) -> str:
    """Join `[N, C]` into `[N]`. No operator does, so neighbours are joined until one is left."""
    blanks = _blanks(graph, parts)
    for _ in range((MAX_CHARACTERS - 1).bit_length()):
        parts = graph.Concat(parts, blanks, axis=1)
        even, odd = (graph.Slice(parts, [a], [b], [1], [2]) for a, b in ((0, -1), (1, _END)))
        parts = graph.StringConcat(even, odd)
    return str(graph.Reshape(parts, [-1]))
