"""The `xcrossnet` command: argument parsing and printing only.

Commands import what they need when they run, which keeps `--help` quick.
"""

import sys

import typer

from xcrossnet_rec.cli import cluster, data, experiments, models, setup, shipping, training
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.install import explained_imports

app = typer.Typer(
    help="Train click-through-rate models on sharded tables, and ship them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _commands in (setup, data, training, shipping, experiments, models, cluster):
    app.add_typer(_commands.app)


def main() -> None:
    try:
        with explained_imports():
            app(prog_name="xcrossnet")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
