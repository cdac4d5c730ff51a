"""Migrations of a fitted encoder."""

from xcrossnet_rec.storage import Header, StoredFormat


def upgrade_schema(first: Header) -> Header:
    """Upgrade the schema that encoders and bundles of version 1 stored."""
    schema = first | {"format": first["format"] | {"verbatim_ids": True}}
    task = {"name": schema.pop("label"), **{k: schema.pop(k) for k in ("positive", "negative")}}
    return schema | {"tasks": [{"kind": "binary", **task}]}


def _from_version_1(spec: Header) -> Header:
    reading, layout = upgrade_schema(spec["reading"]), spec["layout"]
    task = reading["tasks"][0] | {"mean": layout["positive_rate"]}
    return spec | {"reading": reading, "layout": layout | {"tasks": [task]}}


FORMAT = StoredFormat(_from_version_1, dict, checksum_from=3)
