"""Every rank trains on the same rows, even if the input changes while the ranks start."""

import os
import time
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq

from tests.ranks import Ranks, run_ranks
from xcrossnet_rec import train
from xcrossnet_rec.data.prepare import inputs, job
from xcrossnet_rec.errors import ReportedElsewhere


def rows(count):
    return pa.table({"label": [0, 1] * (count // 2), "item": ["a", "a", "c", "c"] * (count // 4)})


def config(folder):
    data = {"train": f"{folder}/log", "cache": f"{folder}/cache", "columns": {"item": "category"}}
    return {"data": data, "model": {"name": "lr"}, "train": {"max_steps": 2, "device": "cpu"}}


def wait_for(folder, pattern):
    while not any(Path(folder).glob(pattern)):
        time.sleep(0.05)


def train_while_rows_are_appended(folder):
    list_files = inputs.list_files

    def list_around_an_append(*arguments):
        if os.environ["RANK"] == "1":
            wait_for(folder, "log/_delta_log/*1.json")
        found = list_files(*arguments)
        if os.environ["RANK"] == "0":
            deltalake.write_deltalake(f"{folder}/log", rows(40), mode="append")
        return found

    inputs.list_files = list_around_an_append
    return train(config(folder), f"{folder}/run", quiet=True)["valid"]["rows"]


def test_ranks_take_the_files_that_the_first_listed(tmp_path):
    deltalake.write_deltalake(tmp_path / "log", rows(400))
    assert run_ranks(2, train_while_rows_are_appended, tmp_path) == [40, 40]
    assert len(list(tmp_path.glob("cache/*/prepared.json"))) == 1


def train_while_a_file_is_rewritten(folder):
    open_cache = job.open_cache

    def rewrite_first(*arguments):
        wait_for(folder, "cache/*/prepared.json")
        pq.write_table(rows(440), f"{folder}/log")
        return open_cache(*arguments)

    if os.environ["RANK"] == "1":
        job.open_cache = rewrite_first
    train(config(folder), f"{folder}/run", quiet=True)


def test_ranks_that_read_different_contents_do_not_train(tmp_path):
    pq.write_table(rows(400), tmp_path / "log")
    first, second = Ranks(2, train_while_a_file_is_rewritten, tmp_path).outcomes()
    assert "different contents in the same input files" in str(first)
    assert isinstance(second, ReportedElsewhere)
