"""What the config's columns come to, before any row is read: fields, tables and their rules."""

from typing import Any

from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.columns.category import Ids
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.encoder import EncoderSpec
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.errors import UserError


def checked_features(data: DataConfig) -> dict[str, Column]:
    features = data.features
    if not features:
        raise UserError(
            "data.columns names no feature. List them, or let `xcrossnet init FILE` write a config."
        )
    labels = {plain_name(task.name) for task in data.tasks}
    for name, column in features.items():
        if plain_name(column.source) in labels:
            raise UserError(f"data.columns.{name} is the label. Remove it from the features.")
    vocabulary_columns(features)
    return features


def vocabulary_columns(features: dict[str, Column]) -> dict[str, list[Ids]]:
    """The columns whose values each vocabulary counts."""
    tables: dict[str, list[Ids]] = {}
    for column in features.values():
        if isinstance(column, Ids):
            tables.setdefault(str(column.table), []).append(column)
            first = tables[str(column.table)][0]
            for key in ("min_count", "max_size", "hash_size"):
                if getattr(column, key) != getattr(first, key):
                    raise UserError(
                        f"The columns '{first.name}' and '{column.name}' share the table "
                        f"'{column.table}' but differ in {key}. Give them the same."
                    )
    return {table: sharing for table, sharing in tables.items() if not sharing[0].hash_size}


def definitions(features: dict[str, Column]) -> dict[str, dict[str, Any]]:
    return {name: c.model_dump(mode="json", exclude=c.free_keys) for name, c in features.items()}


def refuse_schema_change(features: dict[str, Column], parent: EncoderSpec) -> None:
    """The parent's weights fit only the features that it was trained on."""

    def refuse(name: str, change: str) -> UserError:
        return UserError(
            f"train.init_from: the column '{name}' {change}. Keep the earlier run's columns, "
            "or train afresh without train.init_from."
        )

    now, before = definitions(features), parent.definitions
    for name in before:
        if name not in now:
            raise refuse(name, "is gone from data.columns")
        for key in {**before[name], **now[name]}:
            if (old := before[name].get(key)) != (new := now[name].get(key)):
                raise refuse(name, f"had {key} {old} and now has {new}")
    for table, (column, *_) in vocabulary_columns(features).items():
        if column.max_size and (rows := parent.layout.tables.get(table, 0)) > column.max_size:
            raise refuse(column.name, f"has {rows:,} rows already, more than its new max_size")
