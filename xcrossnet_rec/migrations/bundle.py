"""Migrations of a bundle."""

from xcrossnet_rec.migrations.encoder import upgrade_schema
from xcrossnet_rec.storage import Header, StoredFormat


def _from_version_1(header: Header) -> Header:
    return header | {"reading": upgrade_schema(header["reading"]), "hashed": [], "encoded": []}


FORMAT = StoredFormat(_from_version_1, dict)  # version 3 only added keys and files
