"""The rows that a run was not trained on, and its predictions for them."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.prepare.job import prepare
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.data.store.shards import Split
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.storage import replacing

_ROWS_AT_A_TIME = 16_384
_SAMPLE_BLOCK = 1000


def final_split(data: Prepared) -> str:
    return "test" if "test" in data.splits else "valid"


def data_of(run: RunFolder) -> Prepared:
    """The run's prepared data, made again from the raw files if the cache has lost it."""
    header = run.header()
    try:
        if Path(header["prepared_data"]).is_dir():
            data = Prepared.open(header["prepared_data"])
        else:
            data = prepare(run.self_contained(run.config()))
    except UserError as error:
        raise UserError(f"This needs the data that {run.path} was trained on. {error}") from None
    if data.fingerprint != header["data_fingerprint"]:
        raise UserError(
            f"This needs the data that {run.path} was trained on, and its files have changed "
            "since. Put them back, or train again."
        )
    return data


def predictions_file(run: RunFolder, split: str) -> Path:
    return run.predictions / f"{split}.npy"


def save_predictions(run: RunFolder, data: Prepared) -> None:
    """Score the final split a block at a time. The yardstick has left its own already."""
    if run.config().model.name == "gbdt":
        return
    name, trained = final_split(data), TrainedRun(run.path)
    shape = (data.splits[name].rows,)
    with replacing(predictions_file(run, name)) as scratch, scratch.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for rows in data.splits[name].batches(_ROWS_AT_A_TIME):
            file.write(trained.probabilities(rows).astype("<f8").tobytes())


def weights_of(rows: Rows) -> NDArray[np.float64]:
    return np.ones(len(rows)) if rows.weights is None else rows.weights.astype(np.float64)


def read_outcomes(split: Split, stride: int) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """Whether each `stride`-th row is positive, and its weight."""
    positive, weights = [], []
    for rows in split.batches(_ROWS_AT_A_TIME // stride * stride or stride):
        positive.append(np.asarray(rows.labels)[::stride] == 1)
        weights.append(weights_of(rows)[::stride].copy())
    return np.concatenate(positive), np.concatenate(weights)


def spread_blocks(split: Split, most_rows: int) -> Iterator[tuple[int, Rows]]:
    """Blocks spread evenly over the split, each with the number of its first row."""
    blocks = ceil(split.rows / _SAMPLE_BLOCK)
    kept = min(blocks, ceil(most_rows / _SAMPLE_BLOCK))
    for block in (place * blocks // kept for place in range(kept)):
        yield block * _SAMPLE_BLOCK, next(split.batches(_SAMPLE_BLOCK, start=block))
