"""Settings compared by what they mean, so that a key which is new or spelled out is no change."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from xcrossnet_rec.config import Config
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.models.registry import resolve

MODEL_SECTIONS = ("model", "history", "tasks", "blend")
"""Together they say what the weights are."""


def meaning(config: Config) -> dict[str, Any]:
    """Every key's value, with defaults filled in. It imports a user's model, for that one's."""
    values = config.model_dump(mode="json")
    with suppress(UserError):  # a stored key that the model has lost then shows as a change
        values["model"] = resolve(config.model).model_dump(mode="json")
    train = config.train
    values["train"] |= {"table_lr": train.table_rate, "table_eps": train.table_epsilon or None}
    return values


def config_changes(before: Config, after: Config) -> dict[str, str]:
    """A sentence for each dotted key that differs."""
    # Two models' own settings differ as a matter of course, and a stored name is not imported.
    if before.model.name != after.model.name:
        old, new = ({"model.name": config.model.name} for config in (before, after))
    else:
        old, new = (dict(dotted(meaning(config))) for config in (before, after))
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return {key: f"{key} was {old.get(key)} and is now {new.get(key)}" for key in keys}


def dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
