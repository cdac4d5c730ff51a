"""Migrations of what `compare`, `tune` and `explain` store."""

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
