"""FuxiCTR's preprocessing of a raw Criteo file, for prepare.py: prepare_fuxictr.py FILE FOLDER

This is FuxiCTR's own preprocess, fit and transform, with the same minimum count and standardised
numbers. Two things spare it work. The rows are cut 8:1:1 in order. And the transform is called
directly, in the batches that `build_dataset` uses, which would first start a Ray cluster and on two
cores give it one worker.
"""

import sys
from pathlib import Path

import polars as pl
import pyarrow as pa
from fuxictr.preprocess import FeatureProcessor
from pyarrow import parquet

NUMBERS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]


def main(file, folder):
    numbers = {"name": NUMBERS, "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"}
    categories = {"name": CATEGORIES, "dtype": "str", "type": "categorical"}
    columns = [column | {"active": True} for column in (numbers, categories)]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "criteo", folder)
    types = dict.fromkeys(["label", *NUMBERS], pl.Float64) | dict.fromkeys(CATEGORIES, pl.String)
    rows = pl.scan_csv(file, separator="\t", has_header=False, schema=types)
    tenth = rows.select(pl.len()).collect().item() // 10
    cuts = {"train": (0, 8 * tenth), "valid": (8 * tenth, tenth), "test": (9 * tenth, None)}
    splits = {name: processor.preprocess(rows.slice(*cut)) for name, cut in cuts.items()}
    processor.fit(splits["train"], min_categr_count=10)
    for name, split in splits.items():
        batches = (
            processor.transform({column.name: column.to_numpy() for column in batch})
            for batch in split.collect().iter_slices(100_000)
        )
        table = pa.concat_tables(map(pa.table, batches))
        parquet.write_table(table, Path(folder, f"{name}.parquet"))


if __name__ == "__main__":
    main(*sys.argv[1:])
