"""Free the disk space of old days' runs."""

from pathlib import Path

from xcrossnet_rec.bundle.replacement import writing
from xcrossnet_rec.daily.record import Day
from xcrossnet_rec.export.forgetting_runs import empty_run, unless_in_use
from xcrossnet_rec.export.ledger_runs import needed_runs
from xcrossnet_rec.runs.folder import RunFolder


def prune_days(run: RunFolder, bundle: Path, keep: int) -> list[Path]:
    """Empty the runs of `bundle`'s judged days, but for `run` and the newest `keep`.

    Whatever the next day needs stays, even after a rollback. So does each day's record, without
    which an old day that is run again would be deployed twice.
    """
    with writing(bundle, wait=True) as writer:
        own = (one.path for one in writer.ledger.runs if one.verdict != "ancestor")
        days = {path: day for path in own if (day := Day.read(RunFolder(path)))}
        latest = sorted(days, key=lambda path: days[path].began)[-keep:]
        needed = {run.path.resolve(), *latest, *needed_runs(writer.ledger)}
        for path, day in days.items():
            if day.verdict == "pending":
                needed |= {path, *(Path(x).resolve() for x in (day.parent, day.events_from) if x)}
        pruned = []
        for other in (RunFolder(path) for path in days if path not in needed):
            if not any(x.exists() for x in (other.checkpoints, other.encoder, other.parent)):
                continue
            with unless_in_use(other) as is_free:  # a job that holds it is judging it again
                if is_free:
                    days[other.path].write(other, pruned=True)
                    empty_run(other)
                    pruned.append(other.path)
    return pruned
