"""Define the commands `retrain` and `recalibrate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from xcrossnet_rec.cli.arguments import ConfigFile, OverrideList
from xcrossnet_rec.cli.training import Source, print_metrics
from xcrossnet_rec.terminal import echo

app = typer.Typer()

_UNSET = "Unset: %g, and more than chance explains."


@app.command()
def retrain(
    config: ConfigFile,
    out: Annotated[
        Path, typer.Option(metavar="RUN", help="The day's run folder, beside the earlier days'.")
    ],
    bundle: Annotated[Path, typer.Option(metavar="DIR", help="The bundle that is served.")],
    overrides: OverrideList = None,
    holdout: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Rows for the gate. Unset: the day's validation rows."),
    ] = None,
    afresh: Annotated[
        bool, typer.Option("--afresh", help="Start cold, as another model or schema must.")
    ] = False,
    quantize: Annotated[
        Literal["int8", "fp16"] | None, typer.Option(help="Store smaller tables.")
    ] = None,
    auc_margin: Annotated[
        float | None,
        typer.Option(
            min=0, help=f"The AUC that it may lose to the serving model. {_UNSET % 0.002}"
        ),
    ] = None,
    calibration_margin: Annotated[
        float | None,
        typer.Option(
            min=0, help=f"How much further from 1 its calibration may be. {_UNSET % 0.05}"
        ),
    ] = None,
    drop_margin: Annotated[
        float | None,
        typer.Option(min=0, help=f"How far AUC may fall from one day to the next. {_UNSET % 0.05}"),
    ] = None,
    rate_factor: Annotated[
        float | None,
        typer.Option(min=1, help=f"By what factor the click rate may change. {_UNSET % 1.5}"),
    ] = None,
    keep_runs: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Once it ships, prune all but the last N days' runs."
        ),
    ] = None,
) -> None:
    """Continue the serving model on a day's rows, and ship it unless it is worse (status 3)."""
    import xcrossnet_rec

    checked = xcrossnet_rec.load_config(config, overrides or ())  # before the slow imports
    day = xcrossnet_rec.retrain(
        checked,
        out,
        bundle,
        holdout=holdout,
        afresh=afresh,
        quantize=quantize,
        auc_margin=auc_margin,
        calibration_margin=calibration_margin,
        drop_margin=drop_margin,
        rate_factor=rate_factor,
        keep_runs=keep_runs,
    )
    if day is not None:
        if figures := {k: v for k, v in {"baseline": day.baseline, "new": day.new}.items() if v}:
            print_metrics(figures)
        echo(f"Accepted: {out} was shipped to {bundle}.")


@app.command()
def recalibrate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")], file: Source
) -> None:
    """Correct a run's predictions on recent labelled rows. Later exports carry the correction."""
    import xcrossnet_rec

    print_metrics(xcrossnet_rec.recalibrate(run, file))
    echo(f"Stored in {run}. These rows fitted it, so judge it on later ones.")
