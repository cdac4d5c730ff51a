"""Commands: export and serve."""

import typer

app = typer.Typer()
