"""Write a tiny project with the installed release, for later releases to open.

    python tests/formats/make_samples.py tests/formats/project-vN

It uses the public functions alone. A stored sample is never made again: add one for a new version.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import unicodedata
from contextlib import suppress
from pathlib import Path

import yaml

import xcrossnet_rec as xc

HOME = "/project"  # stands for wherever the sample lies

# Later reading rules give these cells other meanings, so only its own rules keep a sample's scores.
AWKWARD_ITEMS = {"1": "1.2345678E7", "2": "12345678"}
AWKWARD_TAGS = {"cafe": unicodedata.normalize("NFD", "café"), "tea": "café"}

CONFIG = {
    "data": {
        "train": "rows.csv",
        "cache": "cache",
        "label": "clicked",
        "group": "user",
        "columns": {
            "price": "number",
            "time": "timestamp",
            "user": {"kind": "category", "hash_size": 8},
            "item": {"kind": "category", "table": "items"},
            "seen": {"kind": "list", "table": "items"},
            "tags": {"kind": "list", "pooling": "sum"},
        },
        "split": {"valid": 0.25},
    },
    "model": {"name": "fm", "embedding_dim": 4},
    "train": {"batch_size": 32, "dense_lr": 0.02, "table_lr": 0.3, "device": "cpu", "threads": 1},
    "checkpoint": {"keep": 1},
}
XCROSSNET = {"product_size": 2, "attention_size": 2, "cross_layers": 1, "hidden": [2]}
RUNS = {
    "finished": {"model.name": "xcrossnet", "model": XCROSSNET},
    "unfinished": {"train.epochs": 2, "train.average_steps": 3, "train.sweep_every": 2},
    "batch-norm": {
        "model.name": "dnn",
        "model": {"hidden": [3], "norm": "batch", "embedding_norm": "batch"},
        "data.negative_sampling.keep": 0.8,
    },
    "own-model": {"model.name": "gated:Gated", "model.width": 3},
    "gbdt": {"model.name": "gbdt", "model.trees": 5, "model.leaf_rows": 5},
}
STUDY = ["compare.models=[fm, gbdt]", "compare.seeds=1"]
SEARCH = ["tune.trials=2"]
MARGINS = {"auc_margin": 1, "calibration_margin": 1, "drop_margin": 1, "rate_factor": 9}

GATED = """from torch import nn

from xcrossnet_rec import Model, Output, Settings
from xcrossnet_rec.layers.normalisation import GlobalBatchNorm


class Gated(Model):
    class Settings(Settings):
        width: int = 64

    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        self.gate = nn.Linear(shape.dense, shape.fields)
        self.mlp = nn.Sequential(
            nn.Linear(shape.fields * shape.dim, settings.width),
            GlobalBatchNorm(settings.width),
            nn.Linear(settings.width, 1),
        )

    def forward(self, dense, embeddings):
        vectors = embeddings["vectors"] * self.gate(dense).sigmoid()[:, :, None]
        return Output(self.mlp(vectors.flatten(1)).squeeze(1))
"""


def write_rows(path, day, rows=240, awkward=True):
    chance = random.Random(day)
    items, tags = (AWKWARD_ITEMS, AWKWARD_TAGS) if awkward else ({}, {})
    lines = ["clicked,price,time,user,item,seen,tags,shown"]
    for row in range(rows):
        item, *seen = (str(chance.randrange(8 + day)) for _ in range(chance.randint(1, 4)))
        labels = chance.sample(["cafe", "tea", "cake"], chance.randrange(3))
        price = chance.lognormvariate(1, 1)
        cells = [
            int(chance.random() < (0.85 if int(item) % 2 else 0.1) - 0.05 * (price > 3)),
            f"{price:.2f}" if row % 13 else "",
            f"2024-03-{day:02d} {row // 30:02d}:{row % 30:02d}:00",
            f"u{chance.randrange(12)}",
            items.get(item, item),
            "|".join(items.get(one, one) for one in seen),
            "|".join(tags.get(label, label) for label in labels),
            chance.randint(1, 3),
        ]
        lines.append(",".join(map(str, cells)))
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")


def stop(step, metrics):
    raise InterruptedError


def make():
    """Fill the working directory."""
    write_rows("rows.csv", 1)
    write_rows("day-2.csv", 2)
    write_rows("day-3.csv", 3)
    write_rows("new.csv", 4, rows=20)
    Path("gated.py").write_text(GATED)
    Path("config.yaml").write_text(yaml.safe_dump(CONFIG, sort_keys=False))
    for name, overrides in RUNS.items():
        ending = stop if name == "unfinished" else None
        with suppress(InterruptedError):
            xc.train("config.yaml", f"runs/{name}", overrides, on_validation=ending, quiet=True)
    xc.export_bundle("runs/finished", "bundle")
    for day, rows in enumerate(["rows.csv", "day-2.csv"], 1):
        xc.retrain("config.yaml", f"days/{day}", "serving", [f"data.train={rows}"], **MARGINS)
    xc.compare("config.yaml", "study", STUDY)
    xc.tune("config.yaml", "search", SEARCH)


def expectations():
    """What this release makes of the project, which it leaves changed."""

    def scores(model):
        xc.predict(model, "new.csv", "scores.csv")
        return [float(line) for line in Path("scores.csv").read_text().split()[1:]]

    networks = [name for name in RUNS if name != "gbdt"]
    models = [*(f"runs/{name}" for name in networks), "bundle", "days/2", "serving"]
    expected = {"runs": RUNS, "scores": {model: scores(model) for model in models}, "later": {}}
    for name in networks:
        xc.train("config.yaml", f"runs/{name}", RUNS[name] | {"train.epochs": 2}, quiet=True)
        expected["later"][f"runs/{name}"] = scores(f"runs/{name}")
    xc.retrain("config.yaml", "days/3", "serving", ["data.train=day-3.csv"], **MARGINS)
    expected["later"]["serving"] = scores("serving")
    return expected


def store(folder, out):
    """Copy all but what is made again on demand, with no trace of where it was made."""
    left_out = ["cache", "tensorboard", "*.html", "*.lock", "__pycache__", "*.previous"]
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(*left_out))
    for path in [*out.rglob("*.json"), *out.rglob("*.yaml")]:
        path.write_bytes(path.read_bytes().replace(bytes(folder), HOME.encode()))


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make()
        store(Path.cwd(), out)
        (out / "expected.json").write_text(json.dumps(expectations(), indent=1) + "\n")
