"""Record what one version of the code makes of some data, and hold another version to it.

    python -m benchmarks.oracle record FOLDER
    python -m benchmarks.oracle check FOLDER [--cases PATTERN...] [--parts PART...]

Each `FOLDER/NAME.yaml` is a case. It has a `config`, or else the arguments of `init`, and any
`overrides`. A case with a `new` file is also trained for twelve steps and exported, and scores that
file. With `rank`, it ranks those `candidates` for that `context` too. A refusal is a result like
any other.

    rows      what `init` decides, and every encoded row, exactly
    losses    the training and validation losses, exactly
    stored    the scores of the run and the bundle that were recorded, to 1e-6
    exported  the scores of a bundle that is exported now from the recorded run, to 1e-6
"""

import argparse
import json
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import yaml

import xcrossnet_rec as xc

PARTS = ("rows", "losses", "stored", "exported")
SHORT = {"train.max_steps": 12, "train.validate_every": 6, "train.device": "cpu"}
ARRAYS = ("dense", "ids", "lengths", "targets", "weights", "groups", "vectors")


class Case:
    def __init__(self, file: Path, work: Path) -> None:
        self.spec, self.work = yaml.safe_load(file.read_text()), work
        self.recorded = file.with_suffix("")

    def config(self) -> xc.Settings:
        source = self.spec.get("config", self.work / "config.yaml")
        if "init" in self.spec and not source.exists():
            xc.init(**self.spec["init"], out=source)
        overrides = self.spec.get("overrides", {}) | {"data.cache": str(self.work / "cache")}
        return xc.load_config(source, overrides)

    def rows(self) -> dict:
        config = self.config()
        found = {"columns": json.dumps(config.given()["data"]["columns"], sort_keys=True)}
        for name, split in xc.prepare(config).splits.items():
            rows = next(split.batches(split.rows))
            found |= {f"{name} {x}": getattr(rows, x) for x in ARRAYS}
        return {name: values for name, values in found.items() if values is not None}

    def losses(self) -> dict:
        history = xc.train(self.config(), self.work / "run", SHORT, quiet=True)["history"]
        return {"losses": [[one["train_loss"], one["valid"]["logloss"]] for one in history]}

    def stored(self) -> dict:
        return self.scores(self.recorded / "run") | self.scores(self.recorded / "bundle")

    def exported(self) -> dict:
        run = shutil.copytree(self.recorded / "run", self.work / "copy")
        xc.export_bundle(run, self.work / "bundle")
        return self.scores(self.work / "bundle")

    def scores(self, model: Path) -> dict:
        found = {model.name: [x.to_numpy() for x in xc.predict(model, self.spec["new"]).columns]}
        if "rank" in self.spec:
            ranked = sorted(xc.load(model).rank(**self.spec["rank"]), key=lambda x: x["index"])
            found[f"{model.name} ranks"] = [one["score"] for one in ranked]
        return found

    def result(self, part: str) -> dict:
        try:
            return getattr(self, part)()
        except xc.UserError as refusal:
            return {"refusal": str(refusal)}

    @property
    def parts(self) -> tuple[str, ...]:
        return PARTS if "new" in self.spec else PARTS[:1]


def record(case: Case) -> None:
    shutil.rmtree(case.recorded, ignore_errors=True)
    case.recorded.mkdir()
    for part in case.parts:
        np.savez(case.recorded / part, **(result := case.result(part)))
        if "refusal" in result:
            print(f"{case.recorded.name}, {part}: {result['refusal']}")
        elif part == "losses":
            shutil.copytree(case.work / "run", case.recorded / "run")
            xc.export_bundle(case.recorded / "run", case.recorded / "bundle")


def differences(case: Case, part: str) -> list[str]:
    then, now = dict(np.load(case.recorded / f"{part}.npz")), case.result(part)
    if then.keys() != now.keys():
        return [f"had {sorted(then)}, and has {now.get('refusal', sorted(now))}"]
    found, tolerance = [], 0 if part in ("rows", "losses") else 1e-6
    for name, old in then.items():
        new = np.asarray(now[name])
        if old.shape != new.shape:
            found.append(f"{name} had the shape {old.shape}, and has {new.shape}")
        elif old.dtype.kind == "U":
            found += [f"{name} was {old}, and is {new}"] * bool(old != new)
        elif (off := ~np.isclose(old, new, tolerance, tolerance, equal_nan=True)).any():
            gap = np.abs(old - new)[off].max()
            found.append(f"{name}: {off.sum():,} of {off.size:,} differ, by up to {gap:.3g}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", default=["*"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options, has_differed = parser.parse_args(), False
    for file in sorted(options.folder.glob("*.yaml")):
        if not any(fnmatch(file.stem, pattern) for pattern in options.cases):
            continue
        with tempfile.TemporaryDirectory() as work:
            case = Case(file, Path(work))
            if options.action == "record":
                record(case)
                continue
            for part in (part for part in case.parts if part in options.parts):
                found = differences(case, part)
                print(f"{file.stem}, {part}: {'; '.join(found) or 'the same'}", flush=True)
                has_differed |= bool(found)
    sys.exit(has_differed)


if __name__ == "__main__":
    main()
