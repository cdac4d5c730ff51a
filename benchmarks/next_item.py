"""Next-item accuracy of unedited `init` and `train`, under the papers' leave-one-out protocol.

    python -m benchmarks.next_item DATA --out runs/next-item [--seeds 3] [--only beauty+ ...]

DATA holds next-beauty, next-toys and next-ml-1m, each with events.parquet, and the first two with
items.parquet. Every case gets one seed before any gets a second. Run again, it goes on where it
stopped. Each run keeps its config, and OUT/table.md is written after each.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import xcrossnet_rec as xc


class Case(NamedTuple):
    data: str
    attributes: bool = False
    model: str | None = None  # None: the default


CASES = {
    "beauty+": Case("next-beauty", attributes=True),
    "toys+": Case("next-toys", attributes=True),
    "ml-1m": Case("next-ml-1m"),
    "beauty": Case("next-beauty"),
    "toys": Case("next-toys"),
    **{f"{x}-hstu": Case(f"next-{x}", model="hstu") for x in ("beauty", "toys", "ml-1m")},
    "beauty-two-tower": Case("next-beauty", model="two_tower"),
}


def run(case: Case, data: Path, folder: Path, seed: int) -> dict[str, Any]:
    """Train one seed, with a cache of its own so that its time includes preparing the data."""
    config, source, start = folder / "config.yaml", data / case.data, time.process_time()
    folder.mkdir(parents=True, exist_ok=True)
    config.unlink(missing_ok=True)
    xc.init(
        source / "events.parquet",
        out=config,
        join=[source / "items.parquet"] * case.attributes,
        overrides={"data.split.by": "leave_one_out"},
    )
    overrides = {"train.seed": seed, "train.threads": 1, "data.cache": str(folder / "cache")}
    overrides |= {"model.name": case.model} if case.model else {}
    metrics = xc.train(config, folder / "run", overrides, quiet=True)
    return {**metrics, "cpu_seconds": time.process_time() - start}


def table(out: Path) -> str:
    """Give the mean over seeds of each test figure, with its standard deviation."""

    def cell(values: list[float]) -> str:
        return f"{mean(values):.4f}" + (f" ± {stdev(values):.4f}" if values[1:] else "")

    lines = [
        "| Case | Seeds | NDCG@10 | Recall@10 | Network alone | Covisitation | Popularity "
        "| CPU minutes |",
        "|" + " --- |" * 8,
    ]
    for name in CASES:
        if runs := [json.loads(x.read_text()) for x in sorted(out.glob(f"{name}/*/result.json"))]:
            baselines = runs[0]["test"]["baselines"]
            cells = [
                *(cell([one["test"][key] for one in runs]) for key in ("ndcg@10", "recall@10")),
                cell([one["blend"]["network"]["test"]["ndcg@10"] for one in runs]),
                *(cell([baselines[key]["ndcg@10"]]) for key in ("covisitation", "popularity")),
                f"{mean(one['cpu_seconds'] for one in runs) / 60:.1f}",
            ]
            lines.append(f"| {' | '.join([name, str(len(runs)), *cells])} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/next-item"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for seed in range(options.seeds):
        for name in options.only:
            folder = options.out / name / f"seed-{seed}"
            if not (result := folder / "result.json").exists():
                result.write_text(json.dumps(run(CASES[name], options.data, folder, seed)))
                (options.out / "table.md").write_text(table(options.out))
    print(table(options.out))


if __name__ == "__main__":
    main()
