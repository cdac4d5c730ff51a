"""Migrations of the files of a run folder."""

from xcrossnet_rec.storage import StoredFormat

RUN_FORMAT = StoredFormat(lambda first: first | {"reading_rules": 1})
DAY_FORMAT = StoredFormat(dict)  # version 2 only added keys, whose defaults suit version 1
RECALIBRATION_FORMAT = StoredFormat(dict, checksum_from=2)
