"""Split features into those of the context, of the item, and of both."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from xcrossnet_rec.columns.transforms import Transforms
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.layout import Side


def feature_sides(
    fitted: Transforms, data: DataConfig, item: str | None, join_keys: Mapping[str, Sequence[str]]
) -> dict[str, Side]:
    """Give each dense value, field, sequence and vector its side, by name.

    The group's column is the context's, and the `item` column the item's. A column that is joined,
    counted or listed from the log has the side of its keys. `join_keys` holds those of each joined
    column, in the joins' order. A file's own history of its target is the context's. Nothing is
    known of any other column, so it counts as both.
    """
    features = data.features
    by_column: dict[str | None, Side] = {item: "item", data.group: "context"}
    derived = {one.source: one.derivation.by for one in features.values() if one.derivation}
    for column, keys in chain(join_keys.items(), derived.items()):
        by_column.setdefault(column, _common(by_column.get(key, "both") for key in keys))

    sequences = {one.name: one.model_dump() for one in fitted.sequences}
    for name, sequence in sequences.items():
        if sequences[sequence["beside"] or name]["target"]:
            by_column.setdefault(features[sequence["input"]].source, "context")

    found: dict[str, list[Side]] = {}  # a dense value and a field may share a name
    for one in (*fitted.dense, *fitted.id_fields, *fitted.vectors):
        sides = (by_column.get(features[name].source, "both") for name in one.columns)
        found.setdefault(one.name, []).extend(sides)
    return {name: _common(sides) for name, sides in found.items()}


def _common(sides: Iterable[Side]) -> Side:
    distinct = set(sides)
    return distinct.pop() if len(distinct) == 1 else "both"
