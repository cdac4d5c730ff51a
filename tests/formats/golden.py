"""Losses that a change must leave as they are, unless it means to change what is learnt.

    python -m tests.formats.golden      records them again

Kernels are chosen by the CPU, and round differently. So the losses are equal bit for bit on the
`arithmetic` that recorded them, and close on any other.
"""

import hashlib
import json
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import xcrossnet_rec as xc
from tests.formats.make_samples import CONFIG, write_rows

RECORD = Path(__file__).with_name("golden.json")

_CRITEO = {
    "label": "label",
    "format": {"separator": "\t", "names": ["label", *(f"c{at}" for at in range(39))]},
    "columns": {f"c{at}": "number" if at < 13 else "category" for at in range(39)},
}
_SMALL = {"product_size": 8, "attention_size": 8, "cross_layers": 2, "hidden": [16]}
CASES = {
    "xcrossnet": ("clicks.tsv", {"model.name": "xcrossnet", "model": _SMALL}),
    "fcn": ("shop.csv", {"model.name": "fcn", "model.embedding_norm": "batch"}),
    "deepfm": (
        "shop.csv",
        {
            "model": {"name": "deepfm", "hidden": [8], "dropout": 0.1, "field_dropout": 0.1},
            "data": {"weight": "shown", "buckets": "quantile", "negative_sampling": {"keep": 0.7}},
            "train": {"average_steps": 3, "sweep_every": 2, "table_decay": 0.01},
        },
    ),
    "dcnv2": (
        "shop.csv",
        {
            "model": {"name": "dcnv2", "hidden": [8], "numeric_segments": 4, "first_order": True},
            "train": {"table_optimizer": "adam", "table_lr": 0.01, "schedule": "cosine"},
            "sharding.type": "none",
        },
    ),
    "scheduled": ("shop.csv", {"train": {"warmup_steps": 4, "schedule": "linear"}}),
    "fnn": ("shop.csv", {"model": {"name": "fnn", "hidden": [8]}}),
}


def arithmetic():
    """All that decides how a sum is rounded here."""
    cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    facts = re.findall(r"^(?:model name|cpu family|model|flags|Features)\s*: (.*)", cpu, re.M)
    return {
        "cpu": hashlib.sha256(repr(facts).encode()).hexdigest()[:16],
        "kernels": torch.backends.cpu.get_cpu_capability(),
        **{library: version(library) for library in ("torch", "torchrec", "numpy")},
    }


def losses(case, folder):
    """The mean training loss of each four steps, and the validation logloss after them."""
    file, overrides = CASES[case]
    config = CONFIG
    if file == "shop.csv":
        write_rows(folder / file, 1, rows=600, awkward=False)
    else:
        xc.synth(1000, folder / file)
        config = CONFIG | {"data": _CRITEO}
    places = {"data.train": str(folder / file), "data.cache": str(folder / "cache")}
    length = {"train.max_steps": 12, "train.validate_every": 4, "train.patience": None}
    config = xc.load_config(xc.load_config(config, places | length), overrides).spelled_out()
    history = xc.train(config, folder / case, quiet=True)["history"]
    return {
        "train": [entry["train_loss"] for entry in history],
        "valid": [entry["valid"]["logloss"] for entry in history],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {case: losses(case, Path(scratch)) for case in CASES}
    RECORD.write_text(json.dumps({"arithmetic": arithmetic(), "losses": found}, indent=1) + "\n")
