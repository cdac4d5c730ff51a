"""Kill each command that changes a bundle, at each of its file operations in turn.

    python -m benchmarks.ledger_kills

A process is forked for each trial, and sends itself SIGKILL just before its n-th operation. The
bundle must then serve the old version or the new one, the ledger must say which, and the same
command must end as it does when nothing kills it. The rows are synthetic.
"""

import argparse
import gc
import logging
import os
import random
import re
import shutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import pandas as pd

import xcrossnet_rec as xc
from xcrossnet_rec.bundle.ledger import Ledger
from xcrossnet_rec.daily.promotion import Promotion
from xcrossnet_rec.data.forgotten import id_hashes
from xcrossnet_rec.export.network import reusing
from xcrossnet_rec.gate.verdict import GateRefused

USERS, ITEMS, ROWS = [f"person-{at:02}" for at in range(20)], list(range(12)), 600
USER = USERS[7]
LOOSE = {"auc_margin": 1, "calibration_margin": 9, "drop_margin": 1, "rate_factor": 9}
_SCRATCH = re.compile(r"/scratch/|\.forgetting/|-removed-\w+/|\.pruned-\w+/")


def day_rows(day: int, *, is_worse: bool = False) -> pd.DataFrame:
    """Draw a day of clicks. Training on a worse one, whose earlier rows lack clicks, does harm."""
    draw, rows = random.Random(day), []
    for at, second in enumerate(sorted(draw.sample(range(86_400), ROWS))):
        user, item = draw.choice(USERS), draw.choice(ITEMS)
        label = draw.random() < (0.8 if item % 4 < 2 else 0.1)
        is_lost = is_worse and at < 0.7 * ROWS and at % 3
        when = datetime(2024, 3, 1) + timedelta(day, second)
        rows.append((str(when), user, item, int(label and not is_lost)))
    return pd.DataFrame(rows, columns=["when", "user", "item", "label"])


class Shop:
    """A project with joins, a history and counters, whose days are deployed to one bundle."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.bundle = folder, folder / "bundle"
        self.runs, self.items = folder / "runs", folder / "items.csv"

    def begin(self) -> None:
        """Write the side tables, and deploy days 0 and 1."""
        self.folder.mkdir(parents=True)
        ages = pd.DataFrame({"user": USERS, "age": range(20, 40)})
        ages.to_csv(self.folder / "users.csv", index=False)
        self.prices().to_csv(self.items, index=False)
        self.retrain(0)
        self.retrain(1)

    @staticmethod
    def prices(**changed: float) -> pd.DataFrame:
        prices = {item: 1.0 + item % 4 for item in ITEMS}
        prices |= {int(name.removeprefix("item")): price for name, price in changed.items()}
        return pd.DataFrame({"item": list(prices), "price": list(prices.values())})

    def config(self, day: int) -> dict[str, Any]:
        columns: dict[str, Any] = dict.fromkeys(["user", "item"], "category")
        columns |= {"age": "number", "price": "number"}
        columns["rate"] = {"kind": "counter", "by": "item", "of": "label"}
        columns["visits"] = {"kind": "counter", "by": "user"}
        liked = {"by": "user", "item": "item", "where": "label"}
        columns["liked"] = {
            "kind": "sequence",
            "target": "item",
            "max_length": 3,
            "from_log": liked,
        }
        joins = [{"files": str(self.folder / f"{x}s.csv"), "key": x} for x in ("user", "item")]
        data = {"train": str(self.file(day)), "cache": str(self.folder / "cache"), "workers": 1}
        data |= {"columns": columns, "joins": joins, "group": "user", "lag": "1h", "min_count": 1}
        train = {"batch_size": 50, "dense_lr": 0.05, "table_lr": 0.5, "epochs": 1}
        return {
            "data": data | {"split": {"time": "when", "valid": 0.3}},
            "model": {"name": "lr"},
            "train": train | {"device": "cpu", "threads": 1},
            "sharding": {"type": "none"},
        }

    def file(self, day: int) -> Path:
        return self.folder / f"day-{day}.csv"

    def retrain(self, day: int, overrides: Any = (), **options: Any) -> Any:
        if not self.file(day).exists():
            day_rows(day).to_csv(self.file(day), index=False)
        out = self.runs / str(day)
        return xc.retrain(
            self.config(day), out, self.bundle, overrides, quiet=True, **LOOSE | options
        )

    def refuse(self, day: int) -> GateRefused:
        """Run a valid day whose model is worse."""
        if not self.file(day).exists():
            day_rows(day, is_worse=True).to_csv(self.file(day), index=False)
        try:
            self.retrain(day, calibration_margin=0.02)
        except GateRefused as refusal:
            return refusal
        raise AssertionError(f"Day {day} was accepted.")

    def scores(self, user: str = USER, model: Path | None = None, **context: Any) -> list[float]:
        context = {"user": user, "when": "2024-04-01 10:00:00"} | context
        ranked = xc.load(model or self.bundle).rank(context, ITEMS)
        return [round(x["score"], 6) for x in sorted(ranked, key=lambda one: one["index"])]

    def holders(self, user: str = USER) -> list[str]:
        """Search every stored file for the user's id, as text and as the hash that state keeps."""
        signs = user.encode(), id_hashes([user])[0, 0].tobytes()
        files = (x for x in self.folder.rglob("*") if x.is_file() and x.suffix != ".csv")
        found = (x for x in files if any(sign in x.read_bytes() for sign in signs))
        return sorted(str(path.relative_to(self.folder)) for path in found)


def stop_once_trained(run: Callable[[], Any]) -> None:
    """Stop a day once it has trained and before it is judged."""
    with (
        mock.patch.object(Promotion, "decide", side_effect=InterruptedError),
        suppress(InterruptedError),
    ):
        run()


COMMANDS: dict[str, Callable[[Shop], Any]] = {
    "retrain, accepted": lambda shop: shop.retrain(2),
    "retrain, refused": lambda shop: shop.refuse(2),
    "export": lambda shop: xc.export_bundle(shop.runs / "1", shop.bundle, quantize="fp16"),
    "refresh": lambda shop: xc.export_bundle(
        shop.bundle, shop.bundle, items=shop.items, key="item"
    ),
    "rollback": lambda shop: xc.roll_back(shop.bundle),
    "rollback --to --only": lambda shop: xc.roll_back(shop.bundle, 1, only="model"),
    "forget": lambda shop: xc.forget(shop.bundle, "user", [USER]),
}


def _target(event: str, arguments: tuple[Any, ...]) -> str | None:
    """Return the path that an audited event is about to change, if it changes one."""
    if event == "ctypes.dlsym":
        return "an exchange of folders" if arguments[1] == "renameat2" else None
    if event == "open":
        is_written = arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int)
        return str(arguments[0]) if is_written else None
    if event in ("os.rename", "os.link"):
        return " ".join(map(str, arguments[:2])) if event == "os.rename" else str(arguments[1])
    if event not in ("os.mkdir", "os.remove", "os.rmdir"):
        return None
    descriptor = arguments[-1]
    folder = Path() if descriptor in (None, -1) else Path(f"/proc/self/fd/{descriptor}").readlink()
    path = str(folder / arguments[0])
    return path if os.path.lexists(path) != (event == "os.mkdir") else None


def killed(work: Callable[[], Any], at: int, in_scratch: int = 1) -> bool:
    """Run `work` in a forked process that dies at its `at`-th operation. False if it ends first.

    Of the operations within a scratch folder, only one in `in_scratch` counts.
    """
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL), f"The command failed with status {status}."
        return status != 0
    numbers, scratch_numbers = count(), count(1)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (target := _target(event, arguments)) is None:
            return
        is_scratch = all(map(_SCRATCH.search, target.split(" ")))
        if not (is_scratch and next(scratch_numbers) % in_scratch) and next(numbers) == at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(hook)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def outcome(shop: Shop) -> dict[str, Any]:
    """Check that the bundle is served and the ledger is true, and return what they hold."""
    kept = xc.versions(shop.bundle)
    (serving,) = (one for one in kept if one.is_serving)
    ledger = Ledger.read(shop.bundle)
    return {
        "served": (serving.number, shop.scores(), shop.scores(USERS[0])),
        "versions": [(x.number, x.run, x.state_run, shop.scores(USERS[0], x.path)) for x in kept],
        "previous": ledger.previous,
        "runs": [(one.path.name, one.verdict) for one in ledger.runs],
    }


def trials(shop: Shop, name: str, stride: int = 1, first: int = 0, in_scratch: int = 1) -> int:
    """Kill a command at every `stride`-th operation, and return how many kills there were."""
    command, start = COMMANDS[name], shop.folder.with_name("start")
    if name.startswith("retrain"):
        stop_once_trained(lambda: command(shop))
    shutil.copytree(shop.folder, start)
    before = outcome(shop)
    command(shop)
    after = outcome(shop)
    assert before["served"] != after["served"]
    try:
        for kills in count():
            shutil.rmtree(shop.folder)
            shutil.copytree(start, shop.folder)
            if not killed(lambda: command(shop), at := first + kills * stride, in_scratch):
                return kills
            now = outcome(shop)
            assert now in (before, after), f"{name}, killed at {at}: {now}"
            command(shop)
            assert outcome(shop) == after, f"{name}, run again after a kill at {at}"
            assert name != "forget" or not shop.holders(), f"{at}: {shop.holders()}"
            assert not (shop.folder / "bundle.ledger/scratch").exists()
    finally:
        shutil.rmtree(start)
    raise AssertionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=list(COMMANDS))
    parser.add_argument("--stride", type=int, default=1, help="try every n-th operation")
    parser.add_argument("--in-scratch", type=int, default=1, help="the same, in scratch folders")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as scratch, reusing({}):
        (shop := Shop(Path(scratch, "shop").resolve())).begin()
        fresh = shutil.copytree(shop.folder, Path(scratch, "fresh"))
        gc.freeze()  # or each forked process would walk through all of torch's objects
        print("| Command | Kills, all survived |\n| --- | --- |")
        for name in options.commands:
            shutil.rmtree(shop.folder)
            shutil.copytree(fresh, shop.folder)
            print(
                f"| {name} | {trials(shop, name, options.stride, 0, options.in_scratch)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
