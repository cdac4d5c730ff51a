"""Define the commands `prepare` and `prune`."""

from typing import TYPE_CHECKING, Annotated

import typer

from xcrossnet_rec.cli.arguments import ConfigFile, OverrideList
from xcrossnet_rec.terminal import echo, printable

if TYPE_CHECKING:
    from rich.table import Table

    from xcrossnet_rec.config.data import PublishedConfig
    from xcrossnet_rec.data.store.dataset import Prepared

app = typer.Typer()


@app.command()
def prepare(config: ConfigFile, overrides: OverrideList = None) -> None:
    """Fit the encoder and write encoded shards, or find them in the cache."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    from xcrossnet_rec.config import load_config
    from xcrossnet_rec.data.prepare import job, leaks

    loaded, errors = load_config(config, overrides or ()), Console(stderr=True)
    parts = (SpinnerColumn(), "{task.description}", MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*parts, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Preparing: check the files", total=None)

        def report(stage: str, done: int, total: int) -> None:
            bar.update(task, description=f"Preparing: {stage}", completed=done, total=total)

        prepared = job.prepare(loaded, report=report)

    console, statistics = Console(markup=False, emoji=False, highlight=False), prepared.statistics
    published = loaded.data.published
    console.print(_columns_table(prepared), "", _totals_table(prepared, published), "")
    if published:
        echo(f"Published by: {published.source}. {published.note or ''}".strip())
    if statistics.drift:
        console.print("Drift since the run in train.init_from:", _drift_table(prepared), "")
    if statistics.negative_keep < 1:
        corrected = "corrected" if prepared.layout.logit_offset else "not corrected"
        echo(f"Kept {statistics.negative_keep:.2%} of negatives. Probabilities are {corrected}.")
    for join in statistics.joins:
        key, columns = ", ".join(join.key), ", ".join(join.columns) or "nothing"
        matched = f"{join.match_rate:.2%} of rows match"
        echo(printable(f"Joined {join.origin} on {key} ({matched}): {columns}."))
    if state := statistics.state:
        echo(
            f"Histories and counters stop at {_moment(state.cutoff)} for validation and test, "
            f"and at {_moment(state.end)} in a bundle."
        )
    for warning in [*statistics.warnings(), *leaks.leak_warnings(prepared.leaks, loaded.data)]:
        echo(printable(warning))
    echo(f"Prepared in {prepared.location}")


@app.command()
def prune(
    cache: Annotated[
        str | None, typer.Argument(help="The folder in data.cache. Unset: the default one.")
    ] = None,
    days: Annotated[float, typer.Option(min=0, help="Keep what was used within these days.")] = 7,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
) -> None:
    """Remove prepared data that has not been used lately. Data in use always stays."""
    from xcrossnet_rec.data.store.cache import prune as prune_cache

    entries = prune_cache(cache, days, dry_run)
    gone = "would be removed" if dry_run else "removed"
    for entry in entries:
        outcome = gone if entry.outcome == "removed" else f"kept ({entry.outcome})"
        echo(
            f"{entry.path}  {entry.size / 1e6:,.1f} MB  idle {entry.idle_days:.1f} days  {outcome}"
        )
    sizes = [entry.size for entry in entries if entry.outcome == "removed"]
    echo(f"{len(sizes)} of {len(entries)} entries {gone}: {sum(sizes) / 1e6:,.1f} MB.")


def _table(header: list[str], rows: list[list[str]]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for at, name in enumerate(header):
        table.add_column(name, justify="right" if at else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row[: len(header)]))
    return table


def _moment(seconds: float) -> str:
    import numpy as np

    return f"{np.datetime64(int(seconds), 's')} UTC".replace("T", " ", 1)


def _share(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.2%}"


def _count(number: int | None) -> str:
    return f"{number:,}" if number else ""


def _columns_table(prepared: "Prepared") -> "Table":
    splits = list(prepared.splits)
    rows = [
        [one.name, one.kind, _count(one.table_rows), _share(one.missing_rate)]
        + [_share(one.oov_rates.get(split)) for split in splits]
        for one in prepared.statistics.columns
    ]
    return _table(["Column", "Kind", "Table rows", "Missing", *(f"OOV {x}" for x in splits)], rows)


def _totals_table(prepared: "Prepared", published: "PublishedConfig | None") -> "Table":
    their_rows = {str(name): rows for name, rows in published.rows.items()} if published else {}
    rows = []
    for name, split in prepared.splits.items():
        their_rate = published.positive_rate if published and name == "train" else None
        rates = (split.positives / split.rows, their_rate)
        rows.append([f"{name} rows", _count(split.rows), _count(their_rows.get(name))])
        if prepared.layout.tasks[0].is_event:
            rows.append(
                [f"{name} positive rate", *("" if x is None else f"{x:.3%}" for x in rates)]
            )
    their_size = published.table_rows if published else None
    rows.append(["table rows", _count(sum(prepared.layout.tables.values())), _count(their_size)])
    return _table(["", "Here", *(["Published"] if published else [])], rows)


def _drift_table(prepared: "Prepared") -> "Table":
    rows = [
        [
            one.name,
            *map(_share, (one.oov_rate, one.missing_rate, one.parent_missing_rate)),
            *map(_count, (one.added, one.evicted)),
        ]
        for one in prepared.statistics.drift
    ]
    return _table(["Column", "OOV", "Missing", "Missing before", "Added", "Evicted"], rows)
