"""`predict` on a file of synthetic rows in Criteo's layout, on every core.

python -m benchmarks.serving_files [--baseline CHECKOUT]

Each checkout trains and exports its own bundle, and the two take turns.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import xcrossnet_rec

ROOT = Path(__file__).parent.parent
EXPORT = """
import sys, xcrossnet_rec as xc
config, rows, out = sys.argv[1:]
settings = [f"data.train={rows}", f"data.cache={out}.cache", "train.max_steps=2"]
xc.train(config, f"{out}.run", settings, quiet=True)
xc.export_bundle(f"{out}.run", out)
"""
PREDICT = """
import sys, time
from xcrossnet_rec import predict
start = time.perf_counter()
print(predict(*sys.argv[1:]) / (time.perf_counter() - start))
"""


def run(checkout: Path, script: str, *arguments: Path) -> str:
    command = [sys.executable, "-P", "-c", script, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return subprocess.check_output(command, env=environment, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--folder", type=Path, help="where to keep the bundles between calls")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    checkouts = {"ours": ROOT} | ({"baseline": options.baseline} if options.baseline else {})
    with TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        train, rows = folder / "train.tsv", folder / "rows.tsv"
        xcrossnet_rec.synth(30_000, train)
        xcrossnet_rec.synth(options.rows, rows, seed=1)
        for size in ("small", "paper"):
            rates: dict[str, list[float]] = {name: [] for name in checkouts}
            for name, checkout in [*checkouts.items()] * options.turns:
                bundle = folder / f"{size}-{name}"
                if not bundle.exists():
                    config = checkout / f"configs/criteo/xcrossnet_{size}.yaml"
                    run(checkout, EXPORT, config, train, bundle)
                rates[name].append(float(run(checkout, PREDICT, bundle, rows, folder / "p.csv")))
            print(size, *(f"{name} {max(own):,.0f} rows/s" for name, own in rates.items()))


if __name__ == "__main__":
    main()
