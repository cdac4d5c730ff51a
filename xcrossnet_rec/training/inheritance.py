"""Starting a run's tables from another run's."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from xcrossnet_rec.embedding.shards import LocalShards, Shard
from xcrossnet_rec.training.trained_run import TrainedRun

_ROWS_AT_A_TIME = 1 << 16


def inherit_groups(shards: LocalShards, source: TrainedRun) -> None:
    """Copy each embedding group that `source`, trained on the same data, also has."""
    ours, theirs = _columns(shards.tables.groups), _columns(source.model.groups)
    with shards.editing():
        for shard in shards:
            pairs = [
                (column - shard.column, their_column)
                for group in ours.keys() & theirs.keys()
                for column, their_column in zip(ours[group], theirs[group], strict=True)
                if 0 <= column - shard.column < shard.weight.shape[1]
            ]
            here, there = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            for start, stop in _row_ranges(shard):
                values = source.tables[shard.table].read(shard.row + start, shard.row + stop)
                shard.weight[start:stop, here] = values[:, there].to(shard.weight)


def _columns(groups: Mapping[str, int]) -> dict[str, range]:
    ends = accumulate(groups.values())
    return {name: range(end - groups[name], end) for name, end in zip(groups, ends, strict=True)}


def _row_ranges(shard: Shard) -> Iterator[tuple[int, int]]:
    for start in range(0, len(shard.weight), _ROWS_AT_A_TIME):
        yield start, min(start + _ROWS_AT_A_TIME, len(shard.weight))
