"""Another library's model on the files and columns of a config. benchmarks.accuracy_sets runs it.

    accuracy_rivals.py MODEL CONFIG OUT.npz SEED

Each stops early on the validation rows, and is otherwise at its library's defaults or examples.
It needs the peers' environment.
"""

import copy
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from sklearn.metrics import roc_auc_score

SPLITS = ("train", "valid", "test")
NEWEST_ITEMS = 3  # that trees get of a history
LENGTH, WIDTH, BATCH, MIN_COUNT = 20, 16, 1024, 5


class Data:
    def __init__(self, config):
        data = yaml.safe_load(Path(config).read_text())["data"]
        self.tables = [pd.read_parquet(data[split]) for split in SPLITS]
        self.labels = [
            name for name in data.get("labels") or [data["label"]] if self._is_binary(name)
        ]
        self.columns = {
            name: {"kind": column} if isinstance(column, str) else column
            for name, column in data["columns"].items()
            if column and name in self.tables[0]
        }

    def of_kind(self, *kinds):
        return [name for name, column in self.columns.items() if column["kind"] in kinds]

    def flat(self, table):
        """Numbers, and text for categories. A list in a text cell is one category."""
        numbers = self.of_kind("number", "timestamp")
        flat = {name: pd.to_numeric(table[name], errors="coerce") for name in numbers}
        texts = {name: table[name] for name in self.of_kind("category", "list")}
        for name in self.of_kind("sequence"):
            flat[f"{name}_length"] = table[name].map(len)
            for age in range(1, NEWEST_ITEMS + 1):
                texts[f"{name}_{age}"] = table[name].map(lambda ids, age=age: ids[-age:][:1].sum())
        texts = {name: values.astype("string").fillna("") for name, values in texts.items()}
        return pd.DataFrame(flat | texts), list(texts)

    def _is_binary(self, name):
        return self.tables[0][name].nunique() == 2


def lightgbm(data, seed):
    import lightgbm

    (train, texts), (valid, _), (test, _) = map(data.flat, data.tables)
    types = {name: pd.CategoricalDtype(train[name].unique()) for name in texts}
    for table in (train, valid, test):
        for name, dtype in types.items():
            table[name] = pd.Categorical.from_codes(
                dtype.categories.get_indexer(table[name]), dtype=dtype
            )
    labels = [table[data.labels[0]] for table in data.tables]
    settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "verbose": -1}
    model = lightgbm.train(
        settings | {"seed": seed},
        lightgbm.Dataset(train, labels[0]),
        2000,
        [lightgbm.Dataset(valid, labels[1])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return model.predict(test)[:, None]


def catboost(data, seed):
    import catboost

    train, valid, test = (
        catboost.Pool(flat, table[data.labels[0]], texts)
        for table in data.tables
        for flat, texts in [data.flat(table)]
    )
    model = catboost.CatBoostClassifier(
        eval_metric="AUC", early_stopping_rounds=50, random_seed=seed, allow_writing_files=False
    )
    return model.fit(train, eval_set=valid, verbose=False).predict_proba(test)[:, 1:]


def rechub_inputs(data, pooling):
    """Its features, the history's and target's among them, and each split's tensors."""
    import torch
    from torch_rechub.basic.features import SequenceFeature, SparseFeature

    (history,) = data.of_kind("sequence")
    target = data.columns[history]["target"]
    features, splits = {}, [{} for _ in SPLITS]
    for name in data.of_kind("category", "list", "number"):
        columns = [table[name] for table in data.tables]
        if name in data.of_kind("number"):  # DIN takes no dense value, so all get buckets
            edges = np.unique(columns[0].quantile(np.arange(1, 64) / 64))
            columns = [pd.Series(np.searchsorted(edges, column)) for column in columns]
        seen = (
            columns[0]
            if name != target
            else pd.concat([columns[0], data.tables[0][history].explode()])
        )
        counts = seen.value_counts()
        known = counts.index[counts >= MIN_COUNT]  # 0 is padding, and 1 any other value
        features[name] = SparseFeature(name, len(known) + 2, WIDTH)
        for split, column, table in zip(splits, columns, data.tables, strict=True):
            split[name] = torch.tensor(known.get_indexer(column) + 2)
            if name == target:
                newest = [ids[-LENGTH:] for ids in table[history]]
                is_item = np.arange(LENGTH, 0, -1) <= np.array([*map(len, newest)])[:, None]
                padded = np.zeros(is_item.shape, np.int64)
                padded[is_item] = known.get_indexer(np.concatenate(newest)) + 2
                split[history] = torch.tensor(padded)
    rows = features[target].vocab_size
    sequence = SequenceFeature(history, rows, WIDTH, pooling, shared_with=target, padding_idx=0)
    candidate = features.pop(target)
    return list(features.values()), [sequence], [candidate], splits


def rechub(name, data, seed):
    import torch
    from torch_rechub.models import multi_task, ranking

    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    *parts, splits = rechub_inputs(data, "concat" if name in ("din", "bst") else "mean")
    kinds, layers = ["classification"] * len(data.labels), {"dims": [128, 64]}
    everything, towers = (
        [one for part in parts[::-1] for one in part],
        [{"dims": [32]}] * len(kinds),
    )
    model = {
        "din": lambda: ranking.DIN(*parts, layers, {"dims": [36]}),
        "bst": lambda: ranking.BST(*parts, layers, nhead=2),
        "mmoe": lambda: multi_task.MMOE(everything, kinds, 4, {"dims": [64]}, towers),
        "ple": lambda: multi_task.PLE(everything, kinds, 2, 1, 4, {"dims": [64]}, towers),
    }[name]()
    if (
        name == "bst"
    ):  # it leaves torch's feed-forward width of 2,048, which would take all the time
        (layer,) = model.transformer_layers.layers
        layer.linear1, layer.linear2 = torch.nn.Linear(WIDTH, 64), torch.nn.Linear(64, WIDTH)
    labels = [torch.tensor(table[data.labels].to_numpy(np.float32)) for table in data.tables]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-5, fused=True)

    def scores(split, rows):
        return model({name: ids[rows] for name, ids in splits[split].items()}).view(len(rows), -1)

    @torch.no_grad()
    def predictions(split):
        model.eval()
        return torch.cat(
            [scores(split, rows) for rows in torch.arange(len(labels[split])).split(BATCH)]
        )

    aucs = []
    while len(aucs) < 20 and (not aucs or len(aucs) - np.argmax(aucs) <= 1):
        model.train()
        for rows in torch.randperm(len(labels[0])).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy(scores(0, rows), labels[0][rows]).backward()
            optimizer.step()
        aucs.append(roc_auc_score(labels[1][:, 0], predictions(1)[:, 0]))
        if aucs[-1] == max(aucs):
            best = copy.deepcopy(model.state_dict())
    print(name, "validation AUC by epoch:", np.round(aucs, 4), file=sys.stderr)
    model.load_state_dict(best)
    return predictions(2).numpy()


def main():
    name, config, out, seed = sys.argv[1:]
    trees = {"lightgbm": lightgbm, "catboost": catboost}
    fit = trees.get(name, partial(rechub, name))
    __import__(name if name in trees else "torch_rechub")  # before the clock starts
    started = time.process_time()
    test = fit(Data(config), int(seed))
    np.savez(out, test=test.astype(np.float64), seconds=time.process_time() - started)


if __name__ == "__main__":
    main()
