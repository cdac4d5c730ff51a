"""Define the arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
OverrideList = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the config.")
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Source = Annotated[str, typer.Argument(metavar="FILE", help="Raw rows: a file, folder or glob.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Quantize = Annotated[Literal["int8", "fp16"] | None, typer.Option(help="Store smaller tables.")]


def options_of(context: typer.Context, *left_out: str) -> dict[str, Any]:
    """Return a command's arguments, to pass to a function that has the same names for them."""
    return {name: value for name, value in context.params.items() if name not in left_out}
