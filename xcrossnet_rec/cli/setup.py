"""Commands that give a project its start: init and synth."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def synth(
    rows: Annotated[int, typer.Option(min=1, help="Rows in each file.")],
    out: Annotated[Path, typer.Option(help="The file to write. With --days, a folder.")],
    seed: Annotated[int, typer.Option(min=0, help="Picks the rows, never the effects.")] = 0,
    day: Annotated[int, typer.Option(min=0, help="Effects drift and ids change by day.")] = 0,
    days: Annotated[
        int | None, typer.Option(min=1, help="Write this many days from --day, as day_D.tsv.")
    ] = None,
) -> None:
    """Write synthetic clicks in Criteo's raw layout."""
    from xcrossnet_rec.data.synth import synth

    for today in range(day, day + (days or 1)):
        report = synth(rows, out / f"day_{today}.tsv" if days else out, seed, today)
        best = "undefined with one class" if report.best_auc is None else f"{report.best_auc:.4f}"
        print(
            f"Wrote {report.rows:,} synthetic rows to {report.path}: "
            f"{report.positive_rate:.1%} clicks, best possible AUC {best}."
        )
