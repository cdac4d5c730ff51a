"""Migrations of what `compare`, `tune` and `explain` store."""

from pathlib import Path

from xcrossnet_rec.storage import Header, StoredFormat


def _results_from_v1(results: Header) -> Header:
    for facts in results["datasets"].values():
        facts["metrics"] = ["auc", "logloss"]
    return results


def _search_from_v1(search: Header) -> Header:
    return search | {"higher_is_better": search["metric"] == "auc"}


def _explanation_from_v1(found: Header) -> Header:
    found["row"]["histories"] = {}
    task = {"task": None, "output": "probability", "error": "logloss", "ordering": "auc"}
    return found | task | {"is_blended": False}


RESULTS_FORMAT = StoredFormat(_results_from_v1)
SEARCH_FORMAT = StoredFormat(_search_from_v1)
EXPLANATION_FORMAT = StoredFormat(_explanation_from_v1)
DEFAULTS_FORMAT = StoredFormat()


def read_defaults(file: Path) -> Header:
    """Read a study's `defaults.json`, or return what its absence stands for.

    A study that began without one had fixed defaults, and no leak stopped it.
    """
    if file.exists():
        return DEFAULTS_FORMAT.read(file)
    has_begun = any(file.with_name(name).exists() for name in ("search.json", "trials"))
    return {"follows_data": not has_begun, "values": {}}
