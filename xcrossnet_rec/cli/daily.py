"""Command: retrain."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from xcrossnet_rec.cli.arguments import ConfigFile, OverrideList
from xcrossnet_rec.cli.training import print_metrics

app = typer.Typer()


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
        float, typer.Option(min=0, help="The AUC that it may lose to the serving model.")
    ] = 0.002,
    calibration_margin: Annotated[
        float, typer.Option(min=0, help="How much further from 1 its calibration may be.")
    ] = 0.05,
    drop_margin: Annotated[
        float, typer.Option(min=0, help="How far AUC may fall below the parent's on its own day.")
    ] = 0.05,
    rate_factor: Annotated[
        float, typer.Option(min=1, help="By what factor the click rate may differ from that day's.")
    ] = 1.5,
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
    )
    if day is not None:
        if figures := {k: v for k, v in {"baseline": day.baseline, "new": day.new}.items() if v}:
            print_metrics(figures)
        print(f"Accepted: {out} was shipped to {bundle}.")
