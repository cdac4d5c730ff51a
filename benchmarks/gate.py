"""How often the gate refuses.

    python -m benchmarks.gate simulate [--rows 1500] [--days 200]
    python -m benchmarks.gate replay CONFIG DAY... [--break-column COL] [--out DIR]

`simulate` draws scores, and trains nothing. `replay` runs `retrain` on a config's days in turn.
Before the last, it tries that day with shuffled labels, and with a column emptied.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.optimize import brentq
from scipy.special import expit

from xcrossnet_rec import load_config, retrain
from xcrossnet_rec.daily import checks
from xcrossnet_rec.daily.record import Day
from xcrossnet_rec.gate.comparison import judge
from xcrossnet_rec.gate.verdict import GateRefused, Margins
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.held_out import HeldOut

TASKS = (BinaryTask(name="click"),)


class SimulatedDay:
    """A click's logit is its user's part plus its item's. A model sees both through noise."""

    def __init__(self, rows: int, seed: int) -> None:
        self._random = random = np.random.default_rng(seed)
        activity = random.lognormal(size=rows // 6)
        self._users = random.choice(len(activity), rows, p=activity / activity.sum())
        self._parts = [0.7 * random.normal(size=rows)[self._users], 0.7 * random.normal(size=rows)]
        self._labels = 1.0 * (random.random(rows) < expit(sum(self._parts) - 0.8))

    def model(self, user_noise: float = 0.15, item_noise: float = 0.15) -> HeldOut:
        """Calibrated, however noisy."""
        noises = self._random.normal(size=(2, len(self._labels)))
        seen = zip(
            self._parts, (user_noise, item_noise), (noises[0][self._users], noises[1]), strict=True
        )
        logits = sum((part + size * noise) / (1 + (size / 0.7) ** 2) for part, size, noise in seen)
        weights = np.ones(len(logits))
        return HeldOut(TASKS, np.c_[self._labels], np.c_[expit(logits - 0.8)], weights, self._users)


def noise_for_drop(drop: float) -> float:
    """The item noise that lowers the AUC so far."""

    def auc(noise: float) -> float:
        return SimulatedDay(60_000, 0).model(item_noise=noise).metrics()["auc"]

    usual = auc(0.15)
    return brentq(lambda noise: usual - auc(noise) - drop, 0.1, 3, xtol=1e-3)


def refused_equal_days(rows: int, days: int, margins: Margins) -> int:
    """By the comparison with yesterday's and last week's models, or by the day's own checks."""
    refused, usual = 0, None
    for seed in range(days):
        day = SimulatedDay(rows, seed)
        verdict = judge(day.model(), day.model(), margins, week_old=day.model())
        own = list(
            checks.label_faults(TASKS, verdict.new, verdict.baseline, usual, checks.Limits())
        )
        refused += bool(verdict.faults or own)
        usual = usual if verdict.faults or own else verdict.new
    return refused


def first_refusal_of_slide(rows: int, seed: int, noises: list[float]) -> int | None:
    for number in range(1, len(noises)):
        day = SimulatedDay(rows, 1000 * seed + number)
        new, serving, first = (day.model(item_noise=noises[n]) for n in (number, number - 1, 0))
        if judge(new, serving, Margins(), week_old=first if number > 1 else None).faults:
            return number
    return None


def worse_within_users(rows: int, seed: int):
    """A model that knows users better than the serving one does, and items worse."""
    day = SimulatedDay(rows, seed)
    return judge(day.model(0.1, 0.9), day.model(2.0, 0.15), Margins())


def simulate(options: argparse.Namespace) -> None:
    rows, days, trials = options.rows, options.days, options.trials
    for name, margins in {"the default": Margins(), "fixed margins": Margins(0.002, 0.05)}.items():
        print(f"Equally good, {name}: {refused_equal_days(rows, days, margins)} of {days} refused")
    verdicts = [worse_within_users(rows, seed) for seed in range(trials)]
    gaps = [np.mean([v.new[k] - v.baseline[k] for v in verdicts]) for k in ("auc", "group_auc")]
    refused = sum(bool(verdict.faults) for verdict in verdicts)
    print(f"AUC {gaps[0]:+.3f} and grouped AUC {gaps[1]:+.3f}: {refused} of {trials} refused")
    noises = [0.15, *(noise_for_drop(0.002 * day) for day in range(1, 8))]
    caught = [n for seed in range(trials) if (n := first_refusal_of_slide(rows, seed, noises))]
    print(f"A slide of .002 a day: {len(caught)} of {trials} refused within a week", end="")
    print(f", at the median on day {np.median(caught):.0f}" if caught else "")


def replay(options: argparse.Namespace, out: Path) -> None:
    config = load_config(options.config)

    def submit(name: str, file: Path) -> bool:
        reason = ""
        try:
            retrain(
                config, out / "runs" / name, out / "bundle", {"data.train": str(file)}, quiet=True
            )
        except GateRefused as refusal:
            reason = f"\n{refusal}"
        day = Day.read(RunFolder(out / "runs" / name))
        before = f"{day.baseline['auc']:.4f}" if day.baseline else "-"
        figures = f"{day.new['rows']:,} rows, AUC {before} -> {day.new['auc']:.4f}"
        print(name, day.verdict, figures, "recalibrated" * day.recalibrated, reason, flush=True)
        return day.verdict == "accepted"

    *earlier, last = options.files
    shipped = sum(submit(file.stem, file) for file in earlier)
    table, label = pq.read_table(last), config.data.tasks[0].name
    broken = {
        "shuffled": (label, table[label].take(np.random.default_rng(0).permutation(len(table))))
    }
    if column := options.break_column:
        broken["emptied"] = column, pa.nulls(len(table), table[column].type)
    for name, (column, cells) in broken.items():
        file = out / f"{name}.parquet"
        pq.write_table(table.set_column(table.column_names.index(column), column, cells), file)
        submit(name, file)
    print(f"{shipped + submit(last.stem, last)} of {len(options.files)} days shipped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    simulated, real = commands.add_parser("simulate"), commands.add_parser("replay")
    for name, default in {"rows": 1500, "days": 200, "trials": 20}.items():
        simulated.add_argument(f"--{name}", type=int, default=default)
    real.add_argument("config")
    real.add_argument("files", nargs="+", type=Path, help="Parquet, one a day")
    real.add_argument("--break-column")
    real.add_argument("--out", type=Path, help="default: a temporary folder")
    options = parser.parse_args()
    if options.command == "simulate":
        simulate(options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            replay(options, options.out or Path(folder))


if __name__ == "__main__":
    main()
