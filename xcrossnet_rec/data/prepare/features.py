"""What the config's columns come to, before any row is read: fields, tables and their rules."""

from collections import Counter
from typing import Any

from xcrossnet_rec.config.data import ColumnConfig, DataConfig
from xcrossnet_rec.data.encoder import EncoderSpec
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.errors import UserError

# These may change from one day to the next, since no weight's meaning depends on them.
_FREE_KEYS = {"min_count", "max_size", "source", "separator", "format"}


def bucket_field(name: str) -> str:
    return f"{name}_bucket"


def calendar_field(name: str, part: str) -> str:
    return f"{name}_{part}"


def checked_features(data: DataConfig) -> dict[str, ColumnConfig]:
    """`data.features`, with numbers also as buckets if nothing else would make a field."""
    features = data.features
    if not features:
        raise UserError(
            "data.columns names no feature. List them, or let `xcrossnet init FILE` write a config."
        )
    if all(column.buckets == "none" for column in features.values()):
        features = {
            name: column.model_copy(update={"buckets": "quantile"})
            for name, column in features.items()
        }
    fields, tables = [], list(shared_tables(features))
    for name, column in features.items():
        if plain_name(str(column.source)) == plain_name(data.label):
            raise UserError(f"data.columns.{name} is the label. Remove it from the features.")
        if column.scale == "none" and column.buckets == "none":
            raise UserError(f"data.columns.{name} has neither a scale nor buckets. Give it one.")
        derived = [calendar_field(name, part) for part in column.parts or ()]
        derived += [bucket_field(name)] if column.buckets not in (None, "none") else []
        fields += derived if column.table is None else [name]
        tables += derived
    for names in (fields, tables):
        name, times = Counter(names).most_common(1)[0]
        if times > 1:
            raise UserError(
                f"data.columns makes two fields or tables named '{name}'. "
                "Rename a feature, and name its column in `source`."
            )
    return features


def shared_tables(features: dict[str, ColumnConfig]) -> dict[str, list[str]]:
    """The categories and lists that feed each table."""
    tables: dict[str, list[str]] = {}
    for name, column in features.items():
        if column.table is not None:
            tables.setdefault(column.table, []).append(name)
    for table, (first, *others) in tables.items():
        for name in others:
            for key in ("min_count", "max_size", "hash_size"):
                if getattr(features[name], key) != getattr(features[first], key):
                    raise UserError(
                        f"The columns '{first}' and '{name}' share the table '{table}' but "
                        f"differ in {key}. Give them the same."
                    )
    return tables


def definitions(features: dict[str, ColumnConfig]) -> dict[str, dict[str, Any]]:
    dumps = {name: column.model_dump(mode="json") for name, column in features.items()}
    return {
        name: {key: value for key, value in dump.items() if key not in _FREE_KEYS}
        for name, dump in dumps.items()
    }


def refuse_schema_change(
    features: dict[str, ColumnConfig], label: str, parent: EncoderSpec
) -> None:
    """The parent's weights fit only the features that it was trained on."""

    def refuse(name: str, change: str) -> UserError:
        return UserError(
            f"train.init_from: the column '{name}' {change}. Keep the earlier run's columns, "
            "or train afresh without train.init_from."
        )

    if plain_name(label) != plain_name(parent.reading.label):
        raise refuse(label, f"is now the label, in place of '{parent.reading.label}'")
    now, before = definitions(features), parent.definitions
    for name in {**before, **now}:
        if name not in now or name not in before:
            raise refuse(name, "is new" if name in now else "is gone from data.columns")
        for key in {**before[name], **now[name]}:
            if (old := before[name].get(key)) != (new := now[name].get(key)):
                raise refuse(name, f"had {key} {old} and now has {new}")
        column = features[name]
        if column.table in parent.vocabularies and column.max_size:
            rows = parent.layout.tables[column.table]
            if rows > column.max_size:
                raise refuse(name, f"has {rows:,} rows already, more than its new max_size")
