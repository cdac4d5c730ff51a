"""Commands: doctor and plan."""

import typer

app = typer.Typer()


@app.command()
def doctor() -> None:
    """Check the installation, and print the command that mends it."""
    from xcrossnet_rec.install import doctor

    found = doctor()
    for name, value in found.facts.items():
        print(f"{name:<16}{value}")
    print(f"\n{found.advice() or 'The installation is sound.'}")
    if not found.ok:
        raise typer.Exit(1)
