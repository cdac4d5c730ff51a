"""When two trials or searches are the same, whichever releases began them."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Any

from xcrossnet_rec.config import Config, load_config
from xcrossnet_rec.config.model import ModelConfig
from xcrossnet_rec.config.stored import CIRCUMSTANCES
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.settings import MODEL_SECTIONS, meaning

# All that a search of version 1 hashed, beside the model's keys.
_HASHED_IN_V1 = {
    "train": "seed epochs max_steps batch_size init_from dense_lr dense_eps dense_l2 clip_norm "
    "table_optimizer table_lr table_eps table_init_std table_decay table_l2 clip_tables "
    "average_steps sweep_every warmup_steps schedule final_rate plateau_patience plateau_factor "
    "validate_every monitor patience precision",
    "sharding": "type tables table_dtype host_tables cache_fraction collectives",
}
_MOST_NEW_MODEL_KEYS = 4


def identity(config: Config, fingerprint: str) -> dict[str, Any]:
    """All that decides a run's result."""
    return {
        "settings": _decisive(config),
        "task_weights": list(config.data.task_weights),
        "data_fingerprint": fingerprint,
        "reading_rules": config.data.format.rules,
    }


def is_identity_of(stored: dict[str, Any] | str, config: Config, fingerprint: str) -> bool:
    """Whether an `identity` that any release stored means the same as this config and data."""
    if isinstance(stored, str):
        return stored in _hashes_in_v1(config, fingerprint)
    if stored["settings"]["model"]["name"] != config.model.name:  # which is not to be imported
        return False
    today = stored | {"settings": _decisive(load_config(stored["settings"]))}
    return today == identity(config, fingerprint)


def _decisive(config: Config) -> dict[str, Any]:
    values = meaning(config)
    values["train"] = {key: v for key, v in values["train"].items() if key not in CIRCUMSTANCES}
    return {section: values[section] for section in (*MODEL_SECTIONS, "train", "sharding")}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _hashes_in_v1(config: Config, fingerprint: str) -> Iterator[str]:
    """A hash does not tell which keys its model had, so try without some that are at default."""
    kept = config.model_dump(
        mode="json", include={name: set(keys.split()) for name, keys in _HASHED_IN_V1.items()}
    )
    values, bare = meaning(config)["model"], {"model": {"name": config.model.name}}
    if _decisive(load_config(kept | {"model": values})) != _decisive(config):
        return  # it sets a key that version 1 did not have
    defaults = meaning(load_config(bare))["model"]
    unset = [
        key for key in values.keys() - ModelConfig.model_fields if values[key] == defaults.get(key)
    ]
    for count in range(_MOST_NEW_MODEL_KEYS + 1):
        for new in combinations(unset, count):
            model = {key: value for key, value in values.items() if key not in new}
            yield _hash([kept | {"model": model}, fingerprint])


@lru_cache(maxsize=10_000)
def _stored_config(run: Path, _written: int) -> Config:
    return RunFolder(run).config()


def trial_folder(study: Path, config: Config, fingerprint: str) -> Path:
    """A release with other keys gave the same trial another name, so it is found by meaning."""
    model = re.sub(r"\W", "_", config.model.name.rpartition(":")[2])
    stem, wanted = f"{model}-seed{config.train.seed}-", identity(config, fingerprint)
    named = study / "trials" / f"{stem}{_hash(wanted)}"
    for run in () if named.exists() else map(RunFolder, sorted(named.parent.glob(f"{stem}*"))):
        with suppress(UserError, FileNotFoundError):
            stored = _stored_config(run.path.resolve(), run.config_file.stat().st_mtime_ns)
            is_alike = stored.model.name == config.model.name
            if is_alike and identity(stored, run.header()["data_fingerprint"]) == wanted:
                return run.path
    return named
