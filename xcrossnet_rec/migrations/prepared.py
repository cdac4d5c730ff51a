"""Migrations of an entry of the cache."""

from xcrossnet_rec.storage import Header, StoredFormat


def _from_version_1(manifest: Header) -> Header:
    for split in manifest["splits"].values():
        split["record"] |= {"targets": 0, "vectors": 0, "checked": False}
    return manifest


FORMAT = StoredFormat(_from_version_1, dict, checksum_from=3)
