"""DeepCTR-Torch's models on rows that benchmarks.accuracy has encoded. It runs this file.

Each keeps the library's default sizes and regularisation, trains with Adam, and is scored at its
best validation AUC. It needs the peers' environment, and prints one line of JSON.
"""

import argparse
import contextlib
import json
import sys
from unittest import mock

import numpy as np
import torch

# On import, the library starts a thread that asks the network for its newest version.
with mock.patch("threading.Thread"):
    from deepctr_torch import models
    from deepctr_torch.callbacks import EarlyStopping
    from deepctr_torch.inputs import DenseFeat, SparseFeat


def build(name, dense, sparse, seed):
    both = [*sparse, *dense]
    return {
        "wide_deep": lambda: models.WDL(both, both, seed=seed),
        "deepfm": lambda: models.DeepFM(both, both, seed=seed),
        "nfm": lambda: models.NFM(both, both, seed=seed),
        "dcn": lambda: models.DCN(both, both, seed=seed),
        "dcnv2": lambda: models.DCN(both, both, cross_parameterization="matrix", seed=seed),
        "xdeepfm": lambda: models.xDeepFM(both, both, seed=seed),
        "autoint": lambda: models.AutoInt(both, both, seed=seed),
        "ipnn": lambda: models.PNN(both, seed=seed),
        # These two take dense values in their linear part alone.
        "afm": lambda: models.AFM(both, sparse, seed=seed),
        "ccpm": lambda: models.CCPM(both, sparse, seed=seed),
    }[name]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", help="an .npz of each split's dense values, ids and labels")
    parser.add_argument("model")
    for option in ("--seed", "--embedding-dim", "--batch-size"):
        parser.add_argument(option, type=int, required=True)
    options = parser.parse_args()
    torch.set_flush_denormal(True)

    rows = np.load(options.rows)
    sparse = [
        SparseFeat(f"field{at}", int(size), options.embedding_dim)
        for at, size in enumerate(rows["table_rows"])
    ]
    dense = [DenseFeat("dense", rows["train_dense"].shape[1])]

    def split(name):
        ids = {field.name: x for field, x in zip(sparse, rows[f"{name}_ids"], strict=True)}
        return {**ids, "dense": rows[f"{name}_dense"]}, rows[f"{name}_labels"]

    with contextlib.redirect_stdout(sys.stderr):
        model = build(options.model, dense, sparse, options.seed)
        model.compile("adam", "binary_crossentropy", metrics=["auc", "logloss"])
        stop = EarlyStopping("val_auc", patience=2, restore_best_weights=True)
        model.fit(
            *split("train"),
            batch_size=options.batch_size,
            epochs=20,
            verbose=0,
            validation_data=split("valid"),
            callbacks=[stop],
        )
        model.load_state_dict(stop.best_weights)
        metrics = {name: model.evaluate(*split(name)) for name in ("valid", "test")}
    print(json.dumps(metrics, default=float))


if __name__ == "__main__":
    main()
