"""Commands: train, demo, evaluate and predict."""

import typer

app = typer.Typer()
