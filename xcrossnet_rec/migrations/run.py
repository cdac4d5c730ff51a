"""Migrate the files of a run folder."""

from xcrossnet_rec.storage import StoredFormat

RUN_FORMAT = StoredFormat(dict, dict)  # only version 2 had `reading_rules`, as its config does
DAY_FORMAT = StoredFormat(dict)  # version 2 only added keys, whose defaults suit version 1
RECALIBRATION_FORMAT = StoredFormat(dict, checksum_from=2)
