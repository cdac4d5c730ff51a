"""Commands: prepare and synth."""

import typer

app = typer.Typer()
