"""Free the disk space of old days' runs."""

from contextlib import suppress
from pathlib import Path

from xcrossnet_rec.daily.lineage import (
    days_beside,
    find_parent,
    previous_run_id,
    run_id,
    serving_run_id,
)
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import remove_folder


def prune_days(run: RunFolder, bundle: Path, keep: int) -> list[Path]:
    """Empty the runs of `bundle`'s judged days beside `run`, but for the newest `keep`.

    Whatever a later day or a rollback needs stays. So does each day's record, without which an old
    day that is run again would be learnt and shipped twice.
    """
    days = days_beside(run, bundle)
    serving = serving_run_id(bundle)
    shipped = {serving, previous_run_id(bundle)} - {None}
    needed = [run.path, *(other.path for other, _ in days[:keep])]
    needed += [Path(day.parent) for _, day in days if day.verdict == "pending" and day.parent]
    with suppress(UserError):  # the serving bundle's run lies elsewhere
        needed += filter(None, [find_parent(run, bundle, serving)])
    kept = {path.expanduser().resolve() for path in needed}

    pruned = []
    for other, day in days:
        if day.verdict == "pending" or other.path.is_symlink() or other.path.resolve() in kept:
            continue
        folders = [other.checkpoints, other.encoder, other.parent, other.pretraining, other.scratch]
        if run_id(other) in shipped or not any(folder.exists() for folder in folders):
            continue
        with suppress(UserError), other.locked():  # a job that holds it is judging it again
            day.write(other, pruned=True)
            for folder in folders:
                remove_folder(folder)
            other.tree_rows.unlink(missing_ok=True)
            pruned.append(other.path)
    return pruned
