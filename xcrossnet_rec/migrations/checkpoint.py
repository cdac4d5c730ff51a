"""Migrations of what a run has learnt."""

from pathlib import Path

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import Header, StoredFormat

FITTED_FORMAT = StoredFormat()
WARM_START_FORMAT = StoredFormat(lambda report: {"tree_shares": {}} | report)


def read_fitted_header(file: Path) -> Header:
    """The header of a finished run's trees or linear model. The first release kept none."""
    if not file.exists():
        raise UserError(
            f"{file.parent} keeps no model, only its metrics and predictions, as gbdt runs did "
            "in earlier releases. Train it again with another --out."
        )
    return FITTED_FORMAT.read(file)
