"""Warm-start tables from another run's, each rank its own shards and a few rows at a time."""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from xcrossnet_rec.embedding.store import EmbeddingStore, TableShard
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint, StoredTable, table_key
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.training.warm_start_ids import Moves

_VALUES_AT_A_TIME = 1 << 22
_OTHER_ADAGRAD = {"sum": "row_sum", "row_sum": "sum"}


def copy_groups(store: EmbeddingStore, source: TrainedRun, moves: Moves) -> None:
    """Copy as much of each table and embedding group as `source` also has."""
    ours, theirs = _columns(store.tables.groups), _columns(source.model.groups)
    with store.editing():
        for shard in (shard for shard in store.shards if shard.table in source.tables):
            pairs = [
                (column - shard.column, their_column)
                for group in ours.keys() & theirs.keys()
                for column, their_column in zip(ours[group], theirs[group], strict=False)
                if 0 <= column - shard.column < shard.weight.shape[1]
            ]
            here, there = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            for rows, values in _overlap(shard, source.tables[shard.table], moves):
                shard.weight[rows, here] = values[:, there].to(shard.weight)


def copy_rows(
    store: EmbeddingStore,
    source: StoredCheckpoint,
    with_state: bool,
    memory: float,
    moves: Moves,
) -> None:
    """Copy every row of the same model's tables, which may be shorter and sharded otherwise.

    Adagrad's sums are multiplied by `memory`.
    """
    with store.editing():
        for shard in (
            one for one in store.shards if table_key(one.table, "weight") in source.shapes
        ):
            pairs = [(shard.weight, source.table(shard.table))]
            for name, state in shard.state.items() if with_state else ():
                is_stored = table_key(shard.table, name) in source.shapes
                part = name if is_stored else _OTHER_ADAGRAD[name]
                pairs.append((state, source.table(shard.table, part)))
            for target, stored in pairs:
                # A column of `row_sum` is the mean square over a whole column shard.
                columns = torch.arange(shard.column, shard.column + shard.weight.shape[1])
                columns //= store.tables.padded_width // stored.width
                for rows, values in _overlap(shard, stored, moves):
                    if target.shape[1] == 1:
                        target[rows].copy_(values[:, columns.unique()].mean(1, keepdim=True))
                    else:
                        target[rows].copy_(values[:, columns])
    fade_sums(store, memory)


def fade_sums(store: EmbeddingStore, kept_share: float) -> None:
    """Shrink Adagrad's sums, which raises each row's learning rate again."""
    with store.editing():
        for shard in store.shards:
            for name in shard.state.keys() & _OTHER_ADAGRAD.keys():
                shard.state[name].mul_(kept_share)


def reset_rows(store: EmbeddingStore, rows_of: Callable[[str], NDArray[np.int64]]) -> None:
    """Give each table's `rows_of` the values and state that they would have in a new run."""
    with store.editing():
        for shard in store.shards:
            rows = rows_of(shard.table) - shard.row
            rows = rows[(rows >= 0) & (rows < len(shard.weight))]
            if not len(rows):
                continue
            store.touch([(shard.table, rows + shard.row)])
            is_reset = torch.zeros(len(shard.weight), dtype=torch.bool)
            is_reset[rows] = True
            is_reset = is_reset.to(shard.weight.device)
            for window, drawn in store.initial_values(shard):
                here = is_reset[window]
                shard.weight[window][here] = drawn.to(shard.weight)[here]
            for state in shard.state.values():
                state.masked_fill_(is_reset[:, None].to(state.device), 0)


def _columns(groups: Mapping[str, int]) -> dict[str, range]:
    ends = accumulate(groups.values())
    return {name: range(end - groups[name], end) for name, end in zip(groups, ends, strict=True)}


def _overlap(
    shard: TableShard, stored: StoredTable, moves: Moves
) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield the runs of the shard's rows that `stored` also has, with its values for them."""
    sources = moves.get(shard.table)
    end = min(len(shard.weight), (stored.rows if sources is None else len(sources)) - shard.row)
    step = max(1, _VALUES_AT_A_TIME // max(stored.width, shard.weight.shape[1]))
    for start in range(0, end, step):
        stop = min(start + step, end)
        low, high = shard.row + start, shard.row + stop
        values = stored.read(low, high) if sources is None else stored.take(sources[low:high])
        yield slice(start, stop), values
