"""From `model.name` to a model. Listing the names imports no model, and so no torch."""

import json
import pkgutil
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from xcrossnet_rec.config.base import Settings
from xcrossnet_rec.config.model import GbdtSettings, ModelConfig
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.errors import UserError

if TYPE_CHECKING:
    from xcrossnet_rec.models.base import Model
    from xcrossnet_rec.models.configured import ConfiguredModel

GBDT = "gbdt"

# name: (its class in this package, what it is)
_NEURAL = {
    "xcrossnet": ("xcrossnet:XCrossNet", "Dense and sparse crosses joined by attention"),
}


def model_summaries() -> dict[str, str]:
    """A line about each built-in model, by name."""
    neural = {name: summary for name, (_, summary) in _NEURAL.items()}
    return neural | {GBDT: "Gradient-boosted trees: a one-process yardstick, not exported"}


def model_names() -> list[str]:
    """Every built-in value of `model.name`."""
    return list(model_summaries())


def settings_class(name: str) -> type[Settings]:
    """The keys that a model adds to the `model` section."""
    return GbdtSettings if name == GBDT else _model_class(name).Settings


def resolve(config: ModelConfig) -> ModelConfig:
    """Check the model's own settings and write out their defaults, which a run then keeps."""
    own = _own_settings(config).model_dump(mode="json", by_alias=True)
    return ModelConfig.parse(config.model_dump(mode="json") | own, "model")


def describe(name: str) -> str:
    """A `model` section for `name`, with every key explained and at its default."""
    fields = ModelConfig.model_fields | settings_class(name).model_fields
    lines = ["model:"]
    for key, field in fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        value = json.dumps(name if key == "name" else default, default=str)
        lines += [f"  # {line}" for line in (field.description or "").splitlines()]
        lines.append(f"  {field.alias or key}: {value}")
    return "\n".join(lines)


def build_model(config: ModelConfig, layout: Layout) -> "ConfiguredModel":
    """The dense part of a model, with weights drawn from torch's global generator."""
    from xcrossnet_rec.models.configured import ConfiguredModel

    if config.name == GBDT:
        raise UserError(
            "gbdt is a yardstick for `train` and `compare`: it has no tables and keeps no model. "
            "Choose another model.name; `xcrossnet models` lists them."
        )
    return ConfiguredModel(_model_class(config.name), _own_settings(config), config, layout)


def _own_settings(config: ModelConfig) -> Settings:
    settings = settings_class(config.name)
    own = [field.alias or key for key, field in settings.model_fields.items()]
    for key in own:
        if key in ModelConfig.model_fields:
            raise UserError(
                f"{config.name} declares the setting '{key}', which every model already has. "
                "Remove or rename it in its Settings."
            )
    known = [*ModelConfig.model_fields, *own]
    for key in config.own_settings:
        if key not in own:
            raise UserError(f"model: {config.name} has no key '{key}'. {_suggest(key, known)}")
    return settings.parse(config.own_settings, "model")


def _model_class(name: str) -> type["Model"]:
    if name in _NEURAL:
        return pkgutil.resolve_name(f"{__package__}.{_NEURAL[name][0]}")
    if ":" not in name:
        raise UserError(
            f"model.name: there is no model '{name}'. {_suggest(name, model_names())} "
            "A model of your own is named as package.module:Class."
        )
    return _users_class(name)


def _users_class(name: str) -> type["Model"]:
    from xcrossnet_rec.models.base import Model

    # `python -m` and torchrun search the working directory; a console script does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"model.name: cannot load '{name}': {error}. Write package.module:Class, with the "
            "module installed, on PYTHONPATH or in the working directory."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise UserError(f"model.name: '{name}' is not a model. Subclass xcrossnet_rec.Model.")
    return found


def _suggest(word: str, known: list[str]) -> str:
    close = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Known: {', '.join(known)}."
