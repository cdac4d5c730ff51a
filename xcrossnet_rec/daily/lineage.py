"""Which run a day continues: the one whose bundle is serving.

A refused day, or one that was rolled back, is therefore no later day's parent.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.daily.record import DAY_FILE, Day
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder


def run_id(run: RunFolder) -> str | None:
    """What a bundle of the run calls it. None unless it is a finished run with its checkpoint."""
    with suppress(DamagedFile, PermissionError):
        metrics = run.metrics() if run.header_file.is_file() else None
        if metrics and "best_step" in metrics:
            return StoredCheckpoint(run.checkpoint(metrics["best_step"])).id
    return None


def serving_run_id(bundle: Path) -> str | None:
    is_there = bundle.is_dir() and any(bundle.iterdir())
    return Manifest.read(bundle).run_id if is_there else None


def find_parent(run: RunFolder, bundle: Path, serving: str | None) -> Path | None:
    """The run, among those beside `run`, that made the bundle. None on the first day."""
    if serving is None:  # if a bundle was lost, a cold start would replace it with no gate
        accepted = [other.path for other in _beside(run) if _has_shipped(other, bundle)]
        return max(accepted, key=lambda path: (path / DAY_FILE).stat().st_mtime, default=None)
    for other in _beside(run):
        if run_id(other) == serving:
            return other.path
    raise UserError(
        f"No run in {run.path.absolute().parent} made the bundle in {bundle}. Name its run with "
        "train.init_from=RUN, or start cold with --afresh --holdout FILE."
    )


def _beside(run: RunFolder) -> Iterator[RunFolder]:
    """Last name first, which for dates is the likeliest."""
    folder = run.path.absolute().parent
    return map(RunFolder, sorted(folder.iterdir() if folder.is_dir() else (), reverse=True))


def _has_shipped(run: RunFolder, bundle: Path) -> bool:
    day = Day.read(run) if run_id(run) else None
    return day is not None and day.verdict == "accepted" and day.bundle == str(bundle)
