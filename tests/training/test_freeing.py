"""No two engines' tables take memory at once, whenever Python's own collector happens to run."""

import gc
from contextlib import suppress

import pytest
from optuna import TrialPruned
from torch.multiprocessing.reductions import StorageWeakRef

from xcrossnet_rec import load_config, train
from xcrossnet_rec.training.engine import Engine


@pytest.fixture
def tables(monkeypatch):
    """The memory of every table made so far. Building an engine beside any of it fails."""
    made, build = [], Engine.__init__

    def build_alone(engine, *arguments):
        assert all(memory.expired() for memory in made)
        build(engine, *arguments)
        made.extend(StorageWeakRef(shard.weight.untyped_storage()) for shard in engine.store.shards)

    monkeypatch.setattr(Engine, "__init__", build_alone)
    gc.disable()
    yield made
    gc.enable()


@pytest.mark.parametrize(
    "settings",
    [
        {"sharding.type": "table_wise"},
        {"sharding.type": "column_wise"},
        {"sharding.type": "data_parallel"},
        {"sharding.type": "none"},
        {"model": {"name": "fnn", "hidden": [8]}},
    ],
    ids=str,
)
def test_a_finished_runs_tables_are_freed(tables, tiny_config, tmp_path, settings):
    config = load_config(tiny_config.model_dump(by_alias=True, exclude_unset=True) | {"model": {}})
    train(config, tmp_path, settings | {"train.max_steps": 2}, quiet=True)
    assert tables
    assert all(memory.expired() for memory in tables)


def test_a_failed_or_pruned_runs_are_freed_before_the_next(tables, tiny_config, tmp_path):
    def prune(*_):
        raise TrialPruned

    with suppress(TrialPruned):
        train(tiny_config, tmp_path / "pruned", ["train.max_steps=2"], on_validation=prune)
    train(tiny_config, tmp_path / "next", ["train.max_steps=2"], quiet=True)
    assert all(memory.expired() for memory in tables)
