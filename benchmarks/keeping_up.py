"""Whether daily retraining scores what a cold refit on the same days does.

    python -m benchmarks.keeping_up CONFIG DAY... [--first 5] [--out DIR] [--set KEY=VALUE]...

`retrain` starts cold on the first days, and continues on each later one but the last. The refit
starts cold on all of those. Both bundles then score the last day, and each task's difference is
given with its paired standard error.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from xcrossnet_rec import load_config, retrain
from xcrossnet_rec.data.scoring_input import read_parsed
from xcrossnet_rec.gate.verdict import GateRefused
from xcrossnet_rec.scoring import open_model
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.significance import paired


def ship(config, files: list[str], site: Path) -> None:
    name = Path(files[-1]).stem
    try:
        retrain(config, site / "runs" / name, site / "bundle", {"data.train": files}, quiet=True)
        print(f"{site.name}: {name} shipped", flush=True)
    except GateRefused as refusal:
        print(f"{site.name}: {name} was refused. {refusal}", flush=True)


def scored(bundles: list[Path], file: str) -> list[HeldOut]:
    """On the rows that are later than all that any bundle's histories and counters know."""
    models, found = [open_model(bundle) for bundle in bundles], []
    cutoff = max(model.reader.tables.cutoff or 0 for model in models)
    for model in models:
        parts = []
        for rows, _ in read_parsed(model.reader.row_parser(labelled=True), file):
            later = rows.take(np.flatnonzero(rows.times >= cutoff)) if cutoff else rows
            parts.append(HeldOut.of(model.tasks, later, model.predictions(later)))
        found.append(HeldOut.joined(parts))
    return found


def print_differences(bundles: dict[str, Path], file: str) -> None:
    """Print each task's figure for two named bundles, and the first one's paired lead."""
    (name, other), (first, second) = bundles, scored(list(bundles.values()), file)
    print(f"On {len(first):,} rows of {file}:")
    for at, task in enumerate(first.tasks):
        ours, theirs = (model.influence(at, task.ordering) for model in (first, second))
        test = paired(ours, theirs, first.judged(at).groups)
        figures = f"{name} {ours.value:.4f}, {other} {theirs.value:.4f}"
        print(
            f"  {task.name} {task.ordering}: {figures}, {test.difference:+.4f} ± {test.error:.4f}"
        )


def run(options: argparse.Namespace, out: Path) -> None:
    config, (*days, last) = load_config(options.config, options.set), options.files
    for files in (days[: options.first], *([day] for day in days[options.first :])):
        ship(config, files, out / "daily")
    ship(config, days, out / "refit")
    print_differences({"daily": out / "daily/bundle", "refit": out / "refit/bundle"}, last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("files", nargs="+", help="one a day, in order")
    parser.add_argument("--first", type=int, default=5, help="the days of the cold start")
    parser.add_argument("--set", action="append", default=[], help="an override of the config")
    parser.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run(options, options.out or Path(folder))


if __name__ == "__main__":
    main()
