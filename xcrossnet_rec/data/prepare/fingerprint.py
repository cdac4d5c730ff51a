"""What makes prepared data the same: the reading rules, the settings and the files' content.

Runs and studies store fingerprints, so a later release must give the same data the same one.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import SystemRandom
from typing import Any

from xcrossnet_rec.config import Config, defaults, load_config
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.encoder import SPEC_FILE, EncoderSpec
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.store.cache import digest, short_hash

_WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(("train", "valid", "test", "side_files", "published"), True),
    **dict.fromkeys(("cache", "local_cache", "workers", "engine"), True),
    "format": {"rules"},
    "joins": {"__all__": {"files"}},
    "columns": {"__all__": {"trusted"}},
    "labels": {"__all__": {"weight"}},
}
# The order in which version 1 hashed each section's keys. Newer keys follow, by name.
_FIRST_KEYS = {
    "data": "format adapter label positive negative weight group columns scale fill clip buckets "
    "bins min_count max_size hash_size missing_is_oov frequency_dense max_waiting split "
    "negative_sampling chunk_mb",
    "format": "type separator names quoted encoding decimal missing bad_rows",
    "split": "by valid test seed time time_format",
    "negative_sampling": "keep positive_rate splits correct",
    "column": "kind source scale fill buckets bins min_count max_size hash_size table pooling "
    "separator max_length parts format",
}


def with_rules(config: Config, rules: int | None) -> Config:
    """`config` under the reading rules of whatever it continues, if that is anything."""
    if rules in (None, config.data.format.rules):
        return config
    return load_config(config, {"data.format.rules": rules})


def parent_rules(config: Config) -> int | None:
    """The reading rules that the vocabularies of `train.init_from` were fitted under."""
    encoder = Path(config.train.init_from or "").expanduser() / "encoder"
    is_there = config.train.init_from and (encoder / SPEC_FILE).exists()
    return EncoderSpec.load(encoder).reading.format.rules if is_there else None


def contents_of(
    groups: Mapping[str, Sequence[InputFile]], columns: Sequence[str], cache: Path
) -> dict[str, Any]:
    """The same wherever the files lie, unless a folder's name holds one of the `columns` read."""
    wanted = set(map(plain_name, columns))
    # In an order of its own, so that processes hash different files and share the results.
    files = [file for group in groups.values() for file in group]
    SystemRandom().shuffle(files)
    with ThreadPoolExecutor(8) as threads:
        digests = dict(threads.map(lambda file: (file.name, digest(file, cache)), files))

    def identify(file: InputFile) -> object:
        partitions = [x for x in file.partitions.items() if plain_name(x[0]) in wanted]
        return file.type, file.compression, partitions, digests[file.name]

    return {name: list(map(identify, group)) for name, group in groups.items()}


def fingerprint(data: DataConfig, contents: dict[str, Any], undecided: Sequence[str] = ()) -> str:
    """Identify prepared data. With `undecided` keys, identify a request that is to decide them."""
    request = [defaults.VERSION, *undecided] if undecided else []
    return short_hash([data.format.rules, _settings(data), contents, *request])


def _settings(data: DataConfig) -> dict[str, Any]:
    """Resolved settings, less those at the neutral value that a release without the key had."""
    settings = data.model_dump(mode="json", exclude=_WITHOUT_EFFECT, exclude_defaults=True)
    for name, column in data.columns.items():
        if column is not None:
            keys = settings["columns"][name] | {"kind": column.kind}
            if data.format.rules > 1:  # version 1 counted a default that was spelled out
                usual = column.defaults(name, data)
                keys = {k: keys[k] for k in keys if getattr(column, k) != usual.get(k)}
            settings["columns"][name] = _in_order("column", keys)
    if settings.get("format") == {}:
        del settings["format"]
    return _in_order("data", settings)


def _in_order(section: str, values: dict[str, Any]) -> dict[str, Any]:
    first = [key for key in _FIRST_KEYS[section].split() if key in values]
    ordered = {key: values[key] for key in [*first, *sorted(values.keys() - first)]}
    nested = ordered.keys() & _FIRST_KEYS.keys() if section == "data" else ()
    return ordered | {key: _in_order(key, ordered[key]) for key in nested}
