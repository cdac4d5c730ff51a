"""Commands: doctor and plan."""

import typer

app = typer.Typer()
