"""Migrate the files of a run folder."""

from xcrossnet_rec.storage import StoredFormat

RUN_FORMAT = StoredFormat(dict, dict)  # only version 2 had `reading_rules`, as its config does
DAY_FORMAT = StoredFormat(dict, dict)  # later versions only added keys, whose defaults suit it
RECALIBRATION_FORMAT = StoredFormat(dict, checksum_from=2)
