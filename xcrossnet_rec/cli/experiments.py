"""Define the commands `compare`, `tune`, `explain` and `report`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import xcrossnet_rec as xc
from xcrossnet_rec.cli.arguments import AsJson, ConfigFile, OverrideList, RunArgument
from xcrossnet_rec.terminal import echo

app = typer.Typer()

Folder = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the results go.")]


@app.command()
def compare(
    config: ConfigFile,
    out: Folder,
    overrides: OverrideList = None,
    models: Annotated[
        str | None, typer.Option(metavar="A,B", help="Short for compare.models.")
    ] = None,
    seeds: Annotated[int | None, typer.Option(metavar="N", help="Short for compare.seeds.")] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Try these values of a key. Repeatable."),
    ] = None,
    study: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the compare section from this file.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option("--scheduler", "-s", help="Run the trials as TorchX jobs here.")
    ] = None,
) -> None:
    """Train models over several seeds, and test their differences. Run again, it goes on."""
    from xcrossnet_rec.display import print_sections

    options = []
    if study is not None:
        section = xc.load_config(study).compare
        options.append(f"compare={section.model_dump_json(exclude_unset=True)}")
    if models is not None:
        options.append(f"compare.models={json.dumps([name.strip() for name in models.split(',')])}")
    if seeds is not None:
        options += [f"compare.seeds={seeds}", "compare.finalist_seeds=null"]
    if scheduler is not None:
        options.append(f"compare.jobs.scheduler={scheduler}")
    for axis in grid or ():
        key, _, values = axis.partition("=")
        options.append(f"compare.grid.{key}=[{values}]")
    options += overrides or ()
    xc.load_config(config, options)  # before the slow imports
    results = xc.compare(config, out, options)
    print_sections(results.sections())
    for facts in results["datasets"].values():
        if (paper := facts["paper"]) and paper["scores"]:
            echo(f"Published: {paper['source']}. Departures:", *paper["departures"], sep="\n  ")
    if failed := [trial for trial in results["trials"] if trial["status"] == "failed"]:
        echo(f"{len(failed)} of {len(results['trials'])} trials failed. Run again to retry them.")
    echo(f"Wrote {out / 'results.json'} and {out / 'report.html'}.")


@app.command()
def tune(
    config: ConfigFile,
    out: Folder,
    overrides: OverrideList = None,
    trials: Annotated[int | None, typer.Option(metavar="N", help="Short for tune.trials.")] = None,
) -> None:
    """Search for the settings that do best on validation. Run again, it goes on."""
    from xcrossnet_rec.experiments import summaries
    from xcrossnet_rec.experiments.candidates import spell

    options = [] if trials is None else [f"tune.trials={trials}"]
    checked = xc.load_config(config, [*options, *(overrides or ())])
    search = xc.tune(checked, out)
    echo(summaries.search_conclusion(search))
    for key, value in search["trials"][search["best"]]["settings"].items():
        echo(f"  {key}={spell(value)}")
    echo(f"Wrote {out / 'report.html'}. To train and test the best config:")
    echo(f"  xcrossnet train {shlex.quote(str(out / 'best.yaml'))} --out RUN")


@app.command()
def explain(
    run: RunArgument,
    file: Annotated[
        str | None,
        typer.Argument(metavar="[FILE]", help="Raw rows that --row counts in. No label is needed."),
    ] = None,
    row: Annotated[
        int, typer.Option(help="The row to explain, from 0: of FILE, or of the validation split.")
    ] = 0,
    rows: Annotated[int, typer.Option(help="How many validation rows to measure on.")] = 10_000,
    task: Annotated[
        str | None, typer.Option(metavar="LABEL", help="The task to explain. Unset: the main one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show which columns and pairs of columns a model relies on, and why it scored one row so."""
    from xcrossnet_rec.display import print_sections

    explanation = xc.explain(run, file, row=row, rows=rows, task=task)
    if as_json:
        echo(json.dumps(explanation, indent=2))
        return
    print_sections(explanation.sections())
    echo(f"Wrote {run / 'explanation.json'} and {run / 'report.html'}.")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Of a run, a study or a search.")],
) -> None:
    """Write report.html, a single page that opens offline."""
    echo(f"Wrote {xc.report(folder)}.")
