"""`kind: sequence`: ordered ids, which reach the model one by one, oldest first."""

from collections import abc
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import spans, starts_of
from xcrossnet_rec.cells import (
    BadCells,
    Tokens,
    parse_categories,
    parse_lists,
    parse_numbers,
)
from xcrossnet_rec.cells.format import MAX_LIST_LENGTH, FormatConfig
from xcrossnet_rec.columns.base import DataSection, TrainingData
from xcrossnet_rec.columns.category.kind import Category, Ids, plain_texts
from xcrossnet_rec.columns.category.transforms import Hashed, Lookup
from xcrossnet_rec.columns.lists import MAX_PADDED_ITEMS, Length, Separator
from xcrossnet_rec.columns.transforms import MISSING, Encoding, FieldTransform, Transforms
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import Keys, Settings, Text

if TYPE_CHECKING:
    from xcrossnet_rec.data.encoder import Encoder
    from xcrossnet_rec.export.encoding import GraphEncoder

_EDGES = np.array([0, 0.5, *(step * 2**power for power in range(42) for step in (1, 1.5))], "f4")
_NUMBER = r"[-+]?([0-9]{1,39}\.?[0-9]{0,39}|\.[0-9]{1,39})([eE][-+]?[0-9]{1,2})?"


class _Ordered(FieldTransform):
    max_length: int
    target: str | None = None
    beside: str | None = None


class SequenceLookup(_Ordered, Lookup):
    type: Literal["sequence_lookup"] = "sequence_lookup"  # type: ignore[assignment]


class SequenceHashed(_Ordered, Hashed):
    type: Literal["sequence_hashed"] = "sequence_hashed"  # type: ignore[assignment]


class SequenceBucketed(_Ordered):
    """Row 0 for a missing item, row 1 below zero, and then two rows for each doubling."""

    type: Literal["sequence_bucketed"] = "sequence_bucketed"

    def table_rows(self, _: Any) -> int:
        return len(_EDGES) + 2

    def encode(self, rows: Encoding) -> NDArray[np.integer]:
        tokens = rows.cells[self.input]
        numbers = parse_numbers(tokens.values, FormatConfig(decimal="."))
        found = np.searchsorted(_EDGES, numbers, side="right") + 1
        return np.where(np.isnan(numbers), 0, found).take(tokens.codes)

    def describe(self, result: Any, _: Any) -> str:
        return f"from {_EDGES[result - 2]:,g}" if result > 1 else (MISSING, "below 0")[result]


class FromLog(Settings):
    """A sequence made of the log's own earlier rows."""

    by: Keys
    """Whose history it is, such as the user's column."""
    item: Text
    """The column whose values it lists."""
    where: Text | None = None
    """A label or column that is 1 in the rows that count. Unset: every row counts."""


class Sequence(Ids):
    target: Text | None = None
    """The category that holds the candidate. The two share its table, and that table's keys."""
    beside: Text | None = None
    """The sequence whose items these describe. The two line up from their newest ends."""
    max_length: Length | None = None
    """Keep only this many items, the newest. Unset: as the sequence that it is `beside`, or 50."""
    separator: Separator | None = None
    """What stands between the items of a text cell. Unset: `|`."""
    newest_first: bool | None = None
    """Its cells begin with the newest item. Unset: as the sequence that it is `beside`, or no."""
    padding: Text | None = None
    """What fills short lists at either end, such as 0. Those `beside` it lose the same places."""
    buckets: Literal["log"] | None = None
    """The items are numbers, such as ages, and get two rows for each doubling."""
    from_log: FromLog | None = None
    """Make it from the log's earlier rows."""

    tensor: ClassVar[str] = "sequence"
    is_jagged: ClassVar[bool] = True
    free_keys: ClassVar[set[str]] = Ids.free_keys | {"separator", "newest_first", "padding"}

    def defaults(self, name: str, data: DataSection) -> dict[str, Any]:
        defaults = super().defaults(name, data) | {"separator": "|", "max_length": 50}
        defaults["buckets"] = None
        if self.buckets:
            if self.target or self.table:
                raise UserError(f"data.columns.{name} has buckets, so it has no target or table.")
            defaults["hash_size"] = len(_EDGES) + 2  # it needs no vocabulary
        if self.beside:
            leader = data.columns.get(self.beside)
            if not isinstance(leader, Sequence) or leader.beside:
                raise UserError(
                    f"data.columns.{name}.beside must name a sequence that is beside no other."
                )
            defaults["max_length"] = leader.resolve(self.beside, data).max_length
            if (self.padding and not leader.padding) or (
                self.newest_first not in (None, bool(leader.newest_first))
            ):
                raise UserError(
                    f"data.columns.{name} takes its padding and order from the sequence that it "
                    f"is beside. Set them on {self.beside}."
                )
            defaults |= leader.model_dump(include={"newest_first", "padding"})
        form = defaults | self.model_dump()
        if self.from_log and (form.get("padding") or form.get("newest_first")):
            raise UserError(
                f"data.columns.{name} is made from the log, oldest first and with no padding. "
                "Remove `newest_first` and `padding`, or `beside`."
            )
        if self.target:
            target = data.columns.get(self.target)
            if not isinstance(target, Category):
                raise UserError(f"data.columns.{name}.target must name a category in data.columns.")
            target = target.resolve(self.target, data)
            if self.table not in (None, target.table):
                raise UserError(
                    f"data.columns.{name} must share the table of its target. Leave out its "
                    f"`table`, or set data.columns.{self.target}.table={self.table}."
                )
            defaults |= target.model_dump(include={"table", "min_count", "max_size", "hash_size"})
        return defaults

    @property
    def derivation(self) -> FromLog | None:
        return self.from_log

    def parse(self, cells: Any, format: FormatConfig) -> Tokens:
        """A missing item keeps its place, so that parallel sequences stay in step."""
        keys: Any = {"keep_last": not self.newest_first, "keep_missing": True}
        tokens = parse_lists(cells, format, str(self.separator), self._most_read, **keys)
        return _respelled_as_numbers(tokens, format) if self.buckets else tokens

    @property
    def _most_read(self) -> int:
        return MAX_LIST_LENGTH if self.padding else self.max_length or 0

    def _pad(self, format: FormatConfig) -> Tokens:
        return parse_categories(pa.array([self.padding]), format)

    def settle(self, parsed: abc.Mapping[str, Any], format: FormatConfig) -> Tokens:
        """The newest `max_length` items between the padding, oldest first."""
        own: Tokens = parsed[self.name]
        if not (self.padding or self.newest_first):
            return own
        lengths, most = np.asarray(own.lengths, np.int64), self.max_length or 0
        # Items are kept from `near` to before `far`, counting from the newest end.
        near, far = np.zeros_like(lengths), np.minimum(lengths, most)
        if self.padding:
            leader = parsed.get(self.beside or "", own)
            in_step = leader.lengths == lengths
            items = np.flatnonzero((leader.keys != self._pad(format).keys)[leader.codes])
            owners = np.repeat(np.arange(len(lengths)), leader.lengths)[items]
            places = items - starts_of(leader.lengths)[owners]
            places = places if self.newest_first else leader.lengths[owners] - 1 - places
            items = in_step[owners]
            owners, places, near[in_step], far[in_step] = (
                owners[items],
                places[items],
                lengths[in_step],
                0,
            )
            np.minimum.at(near, owners, places)
            np.maximum.at(far, owners, (places + 1) * (places < near[owners] + most))
        kept, starts = np.maximum(far - near, 0), starts_of(lengths)
        if self.newest_first:
            items = -spans(1 - starts - far, kept)
        else:
            items = spans(starts + lengths - far, kept)
        return replace(own, codes=own.codes[items], lengths=kept.astype(np.int32))

    @classmethod
    def shortcut(
        cls, columns: abc.Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.object_] | None:
        (column,) = columns
        if column.buckets or not set(map(type, cells)) <= {list, type(None)}:
            return None
        most = column._most_read
        newest_end = slice(most) if column.newest_first else slice(-most, None)
        newest = [(cell or [])[newest_end] for cell in cells]
        lengths = np.array([*map(len, newest)], np.int64)
        is_item = np.arange(lengths.max(initial=1)) < lengths[:, None]
        if is_item.size > MAX_PADDED_ITEMS:
            return None
        padded = np.full(is_item.shape, "", object)
        items = plain_texts([item for one in newest for item in one], format)
        padded[is_item] = np.where(items == "", " ", items)
        return padded

    def fit(self, training: TrainingData) -> Transforms:
        keys = self.model_dump(include={"name", "table", *_Ordered.model_fields})
        field: FieldTransform
        if self.buckets:
            field = SequenceBucketed(input=self.name, **keys)
        elif self.hash_size:
            field = SequenceHashed(input=self.name, size=self.hash_size, **keys)
        else:
            field = SequenceLookup(input=self.name, **keys)
        return Transforms(sequences=(field,))

    @classmethod
    def to_graph(cls, columns: abc.Sequence[Self], raw: str, encoder: "GraphEncoder") -> None:
        """Empty text is padding, on either side. A blank or a marker is a missing item."""
        graph, (column,), (field,) = encoder.graph, columns, encoder.transforms(_Ordered, columns)
        ranks = column._ranks(raw, encoder)
        length = graph.Min(graph.Shape(raw, start=1), [field.max_length])
        newest_first = graph.TopK(ranks, length, results=2)
        ranks, places = (graph.Slice(one, [-1], [-(2**62)], [1], [-1]) for one in newest_first)
        items, mask = graph.GatherElements(raw, places, axis=1), graph.Greater(ranks, 0)
        if column.buckets:
            encoder.add_sequence(field, _bucket_rows(items, encoder), mask)
            return
        ids = encoder.rows(encoder.fingerprints(items), [field])
        encoder.add_sequence(field, ids, mask)
        present, unknown = (
            graph.ReduceSum(graph.cast(one, np.float32), [1])
            for one in (mask, graph.And(mask, graph.Equal(ids, 0)))
        )
        encoder.add_unknown([field], graph.Div(unknown, graph.Max(present, np.float32(1))))

    def _ranks(self, raw: str, encoder: "GraphEncoder") -> str:
        """`[B, L]`: 0 for what `settle` would drop as padding, and highest for the newest item."""
        graph = encoder.graph

        def ranked(texts: str) -> str:
            is_item = graph.cast(graph.Not(graph.Equal(texts, np.array("", object))), np.int64)
            return str(
                graph.Mul(graph.CumSum(is_item, 1, reverse=int(bool(self.newest_first))), is_item)
            )

        def highest(ranks: str, chosen: str | None = None) -> str:
            return str(graph.ReduceMax(graph.Where(chosen, ranks, 0) if chosen else ranks, [1]))

        ranks = ranked(raw)
        if not self.padding:
            return ranks
        leader = encoder.raw[self.beside or self.name]
        theirs, is_real = (
            ranked(leader),
            graph.Not(encoder.equal(leader, self._pad(encoder.format).values)),
        )
        newest = highest(theirs, is_real)
        is_near = graph.Greater(theirs, graph.Max(graph.Sub(newest, self.max_length), 0))
        oldest = graph.ReduceMin(graph.Where(graph.And(is_real, is_near), theirs, newest), [1])
        is_outside = graph.Or(graph.Greater(ranks, newest), graph.Less(ranks, oldest))
        in_step = graph.Equal(highest(ranks), highest(theirs))
        return str(graph.Where(graph.And(in_step, is_outside), 0, ranks))

    def example(self, row: int, encoder: "Encoder") -> Any:
        if self.buckets:
            return [row + 1, row]
        return [
            item for at in range(2) for item in super(Sequence, self).example(row + at, encoder)
        ]


def _respelled_as_numbers(tokens: Tokens, format: FormatConfig) -> Tokens:
    try:
        numbers = parse_numbers(tokens.values.take(tokens.codes), format)
    except BadCells as fault:
        lengths = np.asarray(tokens.lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)[fault.rows]
        rows = np.isin(np.arange(len(lengths)), owners)
        raise BadCells(rows, f"has an item that {fault.reason}", "Mend it.") from None
    texts = pa.array(numbers, from_pandas=True).cast(pa.string()).fill_null("").dictionary_encode()
    return replace(Tokens.of(texts.dictionary, texts.indices.to_numpy()), lengths=tokens.lengths)


def _bucket_rows(items: str, encoder: "GraphEncoder") -> str:
    graph = encoder.graph
    is_number = graph.RegexFullMatch(items, pattern=_NUMBER)
    numbers = graph.cast(graph.Where(is_number, items, np.array("0", object)), np.float64)
    passed = graph.GreaterOrEqual(graph.Unsqueeze(graph.cast(numbers, np.float32), [2]), _EDGES)
    rows = graph.Add(graph.ReduceSum(graph.cast(passed, np.int64), [2], keepdims=0), 1)
    return graph.Mul(rows, graph.cast(is_number, np.int64))
