"""What a stream loses with rows for only half of a column's ids, beside hashing into as many.

    python -m benchmarks.capacity_accuracy CONFIG DAY... [--column user_id] [key=value ...]

`stream --until-idle` learns all days but the last three times: with room for every id, with a
capacity of half of them, and with that many hashed rows. Each bundle then scores the last day.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.keeping_up import scored
from xcrossnet_rec import load_config, stream
from xcrossnet_rec.tasks.significance import paired

MOST_LOSS = 0.003


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("arguments", nargs="+", help="Parquet files, one a day, and overrides")
    parser.add_argument("--column", default="user_id")
    parser.add_argument("--out", help="keeps the streams, so that the same command resumes them")
    options = parser.parse_intermixed_args()
    overrides = [one for one in options.arguments if "=" in one]
    *days, last = (one for one in options.arguments if "=" not in one)
    ids = pl.scan_parquet(days).select(pl.col(options.column).n_unique()).collect().item()
    key = f"data.columns.{options.column}"
    trials = {
        "room for all": f"{key}.capacity={4 * ids}",
        "room for half": f"{key}.capacity={ids // 2}",
        "hashed": f"{key}.hash_size={ids // 2}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or scratch
        (logs := Path(folder, "logs")).mkdir(parents=True, exist_ok=True)
        for day in (day for day in days if not (logs / Path(day).name).exists()):
            shutil.copy(day, logs)
        bundles = [Path(folder, f"bundle-{at}") for at in range(len(trials))]
        for bundle, setting in zip(bundles, trials.values(), strict=True):
            config = load_config(options.config, [f"data.train={logs}", *overrides, setting])
            stream(config, f"{bundle}-run", bundle, until_idle=True, quiet=True)
        models = scored(bundles, last)

    print(f"{ids:,} ids. On the {len(models[0]):,} rows of {last}, with standard errors:")
    gains = []
    for at, task in enumerate(models[0].tasks):
        whole, half, hashed = (model.influence(at, task.ordering) for model in models)
        tests = [paired(half, other, models[0].judged(at).groups) for other in (whole, hashed)]
        gains.append([test.difference for test in tests])
        figures = zip(trials, (whole, half, hashed), strict=True)
        print(f"{task.name} {task.ordering}:", ", ".join(f"{k} {x.value:.4f}" for k, x in figures))
        for name, test in zip(("room for all", "hashed"), tests, strict=True):
            print(f"  room for half, against {name}: {test.difference:+.4f} ± {test.error:.4f}")
    if gains[0][0] < -MOST_LOSS or gains[0][1] <= 0:
        raise SystemExit(f"The main task should lose at most {MOST_LOSS}, and beat hashing.")


if __name__ == "__main__":
    main()
