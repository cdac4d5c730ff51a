"""Find the run that a day continues: the serving one, or a valid day that followed it.

A broken day, or one that was rolled back, is no later day's parent.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.bundle.replacement import previous_of
from xcrossnet_rec.daily.record import DAY_FILE, Day
from xcrossnet_rec.errors import DamagedFile, UserError
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint
from xcrossnet_rec.runs.folder import RunFolder

MOST_UNSHIPPED = 3
"""If so many days after a refused one are refused too, what it learnt is the likely cause."""
WEEK = 7


def run_id(run: RunFolder) -> str | None:
    """Return the id by which a bundle names a finished run, or None if there is no such run."""
    with suppress(DamagedFile, PermissionError):
        metrics = run.metrics() if run.header_file.is_file() else None
        if metrics and "best_step" in metrics:
            return StoredCheckpoint(run.checkpoint(metrics["best_step"])).id
    return None


def serving_run_id(bundle: Path) -> str | None:
    is_there = bundle.is_dir() and any(bundle.iterdir())
    return Manifest.read(bundle).run_id if is_there else None


def previous_run_id(bundle: Path) -> str | None:
    """Return the run id of the bundle that a rollback would bring back."""
    with suppress(UserError):
        return serving_run_id(previous_of(bundle))
    return None


def find_parent(run: RunFolder, bundle: Path, serving: str | None) -> Path | None:
    """Find the run to continue among those beside `run`. The first day has none."""
    if serving is None:  # if a bundle was lost, a cold start would replace it with no gate
        accepted = [other.path for other in _beside(run) if _has_shipped(other, bundle)]
        return max(accepted, key=lambda path: (path / DAY_FILE).stat().st_mtime, default=None)
    for other, day in days_beside(run, bundle):
        if day.replaces == serving and (day.sound or day.verdict == "accepted"):
            is_usable = run_id(other) not in (None, previous_run_id(bundle))  # or rolled back
            if day.verdict == "refused" and day.unshipped_before < MOST_UNSHIPPED and is_usable:
                return other.path
            if day.verdict != "pending":
                break
    for other in _beside(run):
        if run_id(other) == serving:
            return other.path
    raise UserError(
        f"No run in {run.path.absolute().parent} made the bundle in {bundle}. Name its run with "
        "train.init_from=RUN, or start cold with --afresh --holdout FILE."
    )


def shipped_ancestors(day: Day) -> list[RunFolder]:
    """List up to a week of the deployed runs that `day` descends from, the newest first.

    They end at one that was shipped by hand or by a margin of the user's: that set a new standard.
    """
    found: list[RunFolder] = []
    current: Day | None = day
    for _ in range(WEEK * (MOST_UNSHIPPED + 1)):
        if current is None or current.parent is None or len(found) == WEEK:
            break
        parent = RunFolder(Path(current.parent).expanduser())
        has_served, current = not current.unshipped_before, Day.read(parent)
        if has_served:
            if run_id(parent) is None:
                break
            found.append(parent)
            if current is None or current.verdict != "accepted" or current.own_margin:
                break
    return found


def days_beside(run: RunFolder, bundle: Path) -> list[tuple[RunFolder, Day]]:
    """List the days of this bundle, the latest first."""
    days = []
    for other in _beside(run):
        with suppress(UserError, OSError):
            if (day := Day.read(other)) and day.bundle == str(bundle):
                days.append((other, day))
    return sorted(days, key=lambda pair: -pair[1].began)


def _beside(run: RunFolder) -> Iterator[RunFolder]:
    """List the neighbouring runs by name in reverse, which puts the latest date first."""
    folder = run.path.absolute().parent
    return map(RunFolder, sorted(folder.iterdir() if folder.is_dir() else (), reverse=True))


def _has_shipped(run: RunFolder, bundle: Path) -> bool:
    day = Day.read(run) if run_id(run) else None
    return day is not None and day.verdict == "accepted" and day.bundle == str(bundle)
