"""Commands: models."""

from typing import Annotated

import typer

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
        print(registry.describe(name))
        return
    for known, summary in registry.model_summaries().items():
        print(known if names else f"{known:<11}{summary}")
