"""Define the commands `models` and `crosses`."""

from pathlib import Path
from typing import Annotated

import typer

import xcrossnet_rec as xc
from xcrossnet_rec.cli.arguments import ConfigFile, OverrideList
from xcrossnet_rec.terminal import echo

app = typer.Typer()


@app.command()
def models(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Show this model's settings.")
    ] = None,
    names: Annotated[bool, typer.Option("--names", help="Print only names, one a line.")] = False,
) -> None:
    """List the models, or one model's settings with their defaults."""
    from xcrossnet_rec.models import registry

    if name is not None:
        echo(registry.describe(name))
        return
    for known, summary in registry.model_summaries().items():
        echo(known if names else f"{known:<11}{summary}")


@app.command()
def crosses(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="Where to write the config with the crosses added.")],
    overrides: OverrideList = None,
    most: Annotated[int, typer.Option(help="Stop after this many crosses.")] = 10,
) -> None:
    """Search for crosses of columns that help logistic regression, as AutoCross does."""
    found = xc.search_crosses(config, out, overrides or (), most=most)
    for cross in found:
        echo(f"{' x '.join(cross.of)}: validation loss {-cross.gain:+.4f}")
    echo(f"Wrote {out} with {len(found)} new cross{'es' * (len(found) != 1)}.")
