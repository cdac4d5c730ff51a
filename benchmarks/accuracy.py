"""Accuracy on a Criteo sample: python -m benchmarks.accuracy FOLDER --out RUNS [--peers PYTHON]

FOLDER holds train.txt, valid.txt and test.txt in Criteo's raw layout. Three parts:
`recipe` is xcrossnet_small.yaml on two ranks against gbdt, `models` is that config with only
model.name changed, and `paper` is xcrossnet_paper.yaml. Run again, it goes on where it stopped.
"""

import argparse
import json
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from xcrossnet_rec import load_config, model_names, prepare, train
from xcrossnet_rec.cluster.local import run_locally
from xcrossnet_rec.experiments.held_out import predictions_file, read_outcomes, save_predictions
from xcrossnet_rec.experiments.significance import delong, losses, paired_mean, placements
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import read_json, write_json

CONFIGS = Path(__file__).parent.parent / "configs/criteo"
RECIPE = CONFIGS / "xcrossnet_small.yaml"
SPLITS = ("train", "valid", "test")
PEERS = "afm nfm ccpm wide_deep dcn dcnv2 deepfm ipnn xdeepfm autoint".split()  # noqa: SIM905


def on_two_ranks(config, run, overrides):
    if RunFolder(run).metrics() is None:
        run_locally(2, ["train", str(config), f"--out={run}", *overrides])
    return RunFolder(run)


def recipe(options, files):
    data = prepare(RECIPE, files)
    positive, weights = read_outcomes(data.splits["test"], stride=1)
    by_row = {}
    for name in ("xcrossnet", "gbdt"):
        runs = [RunFolder(options.out / f"recipe-{name}-{seed}") for seed in range(options.seeds)]
        for seed, run in enumerate(runs):
            overrides = [*files, f"model.name={name}", f"train.seed={seed}"]
            if name == "gbdt":
                train(RECIPE, run.path, overrides, quiet=True)
            else:
                save_predictions(on_two_ranks(RECIPE, run.path, overrides), data)
        for split, key in (("valid", "auc"), ("test", "auc"), ("test", "logloss")):
            values = [run.metrics()[split][key] for run in runs]
            print(f"{name} {split} {key}: {fmean(values):.4f}, sd over seeds {stdev(values):.4f}")
        scores = [np.load(predictions_file(run, "test")) for run in runs]
        by_row[name] = np.mean(
            [(placements(positive, s, weights), losses(positive, s)) for s in scores], axis=0
        )
    ranking, loss = by_row["xcrossnet"] - by_row["gbdt"]
    tests = {"AUC": delong(positive, ranking, weights), "logloss": paired_mean(loss, weights)}
    for key, test in tests.items():
        low, high = test.interval
        print(f"xcrossnet - gbdt, {key}: {test.difference:+.4f}, 95% [{low:+.4f}, {high:+.4f}]")


def models(options, files):
    print("| Model | Valid AUC | Test AUC | Test logloss | DeepCTR-Torch's test AUC |")
    for name in options.models or model_names():
        ours = train(RECIPE, options.out / name, [*files, f"model.name={name}"], quiet=True)
        cells = [ours["valid"]["auc"], ours["test"]["auc"], ours["test"]["logloss"]]
        theirs = ""
        if options.peers and name in PEERS:
            theirs = f"{peer(name, options, files)['test']['auc']:.4f}"
        print(f"| `{name}` |", *(f"{cell:.4f} |" for cell in cells), theirs, "|", flush=True)


def peer(name, options, files):
    """DeepCTR-Torch's version of a model, on the rows that the recipe encodes."""
    result, rows = options.out / f"peer-{name}.json", options.out / "peer-rows.npz"
    if not result.exists():
        config = load_config(RECIPE, files)
        data = prepare(config)
        arrays = {"table_rows": [data.layout.tables[field.table] for field in data.layout.fields]}
        for split in SPLITS:
            (whole,) = data.splits[split].batches(data.splits[split].rows)
            arrays[f"{split}_ids"] = whole.ids.reshape(whole.lengths.shape)
            arrays[f"{split}_dense"], arrays[f"{split}_labels"] = whole.dense, whole.labels
        np.savez(rows, **arrays)
        command = [
            *(options.peers, Path(__file__).with_name("accuracy_peers.py"), rows, name),
            f"--seed={config.train.seed}",
            f"--embedding-dim={config.model.embedding_dim}",
            f"--batch-size={config.train.batch_size}",
        ]
        write_json(result, json.loads(subprocess.check_output(command)))
    return read_json(result)


def paper(options, files):
    overrides = [*files, "train.batch_size=512"]
    run = on_two_ranks(CONFIGS / "xcrossnet_paper.yaml", options.out / "paper", overrides)
    valid, test = (run.metrics()[split] for split in ("valid", "test"))
    print(f"paper's sizes: {valid['auc']:.4f} | {test['auc']:.4f} | {test['logloss']:.4f}")


def main():
    parts = {"recipe": recipe, "models": models, "paper": paper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", help="default: all")
    parser.add_argument("--seeds", type=int, default=5, help="of the recipe; at least 2")
    parser.add_argument("--peers", help="the Python of an environment with requirements-peers.txt")
    options = parser.parse_args()

    files = [f"data.{split}={options.folder / split}.txt" for split in SPLITS]
    files.append(f"data.cache={options.out / 'cache'}")
    for part in options.parts:
        parts[part](options, files)


if __name__ == "__main__":
    main()
