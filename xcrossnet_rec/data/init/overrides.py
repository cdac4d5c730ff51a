"""Read what the user told `init`: the overrides, and the joins that they and `--join` name."""

from pathlib import Path
from typing import Any

from xcrossnet_rec.config import load_config
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.loading import overridden
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.frames import is_frame, store_frame

Pairs = list[tuple[str, Any]]


def several(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | set) else [values]


def located(source: Any, given: DataConfig) -> Any:
    """Name a source as the config will, so that it holds from any folder."""
    if isinstance(source, list | tuple):
        return [located(one, given) for one in source]
    if is_frame(source):
        return store_frame(source, given.cache)
    if not isinstance(source, str | Path) or "://" in str(source):
        return source
    return str(Path(source).expanduser().absolute())


def without_joins(overrides: Pairs) -> Pairs:
    """Leave out the joins, which `init` completes before they can be part of a config."""
    return [(key, value) for key, value in overrides if not key.startswith("data.joins")]


def given_data(overrides: Pairs) -> DataConfig:
    """Load the overrides alone. A column's key waits for its kind, and a metric for its task."""

    def stands_alone(key: str, value: Any) -> bool:
        try:
            is_plain = not key.startswith(("data.columns", "data.labels"))
            return is_plain or bool(load_config({}, {key: value}))
        except UserError:
            return False

    usable = (one for one in without_joins(overrides) if not one[0].startswith("train.monitor"))
    return load_config({}, [one for one in usable if stands_alone(*one)]).data


def stated_joins(overrides: Pairs, files: list[Any], given: DataConfig) -> list[dict[str, Any]]:
    """List those of `data.joins` and then those of `--join`, with their keys as far as given."""
    of_one = [pair for pair in overrides if pair[0].startswith("data.joins.")]
    others = [pair for pair in overrides if not pair[0].startswith("data.joins.")]
    listed = overridden({}, others).get("data", {}).get("joins") or []
    if not (isinstance(listed, list | tuple) and all("files" in _keys(one) for one in listed)):
        raise UserError("data.joins is a list. Write it as [{files: users.csv, key: user_id}].")
    joins = [join | {"files": located(join["files"], given)} for join in listed]
    joins += [{"files": one} for one in files if one not in [join["files"] for join in joins]]
    return list(overridden({"data": {"joins": joins}}, of_one)["data"]["joins"])


def _keys(join: Any) -> Any:
    return join.keys() if isinstance(join, dict) else ()
