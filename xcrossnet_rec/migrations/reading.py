"""Migrate `data.format.rules`, the version of the reading rules that configs once stated.

What set version 1 apart, and still matters to a stored model, is now two plain settings.
"""

from typing import Any

from xcrossnet_rec.storage import Header

FIRST_SETTINGS: Header = {"data": {"format": {"verbatim_ids": True}, "oov_frequency": "counted"}}


def upgrade_format(format: Any) -> Any:
    """Upgrade a `format` section, of a config or of any stored file."""
    if not isinstance(format, dict) or format.get("rules") not in (1, 2):
        return format
    implied = FIRST_SETTINGS["data"]["format"] if format["rules"] == 1 else {}
    return implied | {key: value for key, value in format.items() if key != "rules"}


def upgrade_data(data: Any) -> Any:
    """Upgrade the keys of a `data` section that lie outside its `format`."""
    format = data.get("format") if isinstance(data, dict) else None
    is_first = isinstance(format, dict) and format.get("rules") == 1
    return FIRST_SETTINGS["data"] | data if is_first else data


def implied_by_run(config: Header) -> Header:
    """Return the settings that a run's stored config implies by lacking them.

    Such a config states every key of its release, and `format.optional` came with the second.
    """
    return {} if "optional" in config.get("data", {}).get("format", {}) else FIRST_SETTINGS
