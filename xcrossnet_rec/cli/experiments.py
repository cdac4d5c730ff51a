"""Commands: compare, tune and explain."""

import typer

app = typer.Typer()
