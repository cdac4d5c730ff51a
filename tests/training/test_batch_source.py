"""The loop reads any `BatchSource`, and resumes from the last batch that it learnt."""

import json
import math
import shutil

import numpy as np
import pytest

from tests.training.runs import assert_same_state, last_checkpoint
from xcrossnet_rec import load_config, prepare, train
from xcrossnet_rec.cluster.world import join
from xcrossnet_rec.data.batch_source import ShardSource
from xcrossnet_rec.learners.base import FitJob
from xcrossnet_rec.migrations.checkpoint import upgrade_progress
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.training.loop import Trainer


class Stream:
    """Batches of any size, with no epochs, whose end shows only when it comes."""

    epoch_steps = math.inf

    def __init__(self, rows, ends):
        self._rows, self._ends, self.offset = rows, ends, 0

    def __next__(self):
        start, self.offset = self.offset, next(end for end in self._ends if end > self.offset)
        return self._rows.cut(start, self.offset)

    def state_dict(self):
        return {"rows": self.offset}

    def load_state_dict(self, state):
        self.offset = state["rows"]


def fit(config, out, ends):
    data, run = prepare(config), RunFolder(out)
    source = Stream(next(data.splits["train"].batches(1000)), ends)
    with join(config) as world:
        trainer = Trainer(config, FitJob(data, run, world, TrainingLog(True, quiet=True)), source)
        if not trainer.resume():
            trainer.engine.store.initialise()
        trainer.fit()
        return trainer.results()


def test_a_source_of_unknown_length_trains_to_its_end_and_resumes_exactly(tiny_config, tmp_path):
    settings = {"train.epochs": None, "checkpoint.every_steps": 3, "checkpoint.keep": 9}
    config, ends = load_config(tiny_config, settings), np.cumsum(range(20, 100, 10)).tolist()
    whole = fit(config, tmp_path / "whole", ends)
    assert (whole["steps"], whole["stopped_early"]) == (len(ends), False)
    assert [entry["step"] for entry in whole["history"]] == [len(ends)]
    assert last_checkpoint(tmp_path / "whole").progress.rows == ends[-1]

    # By step 3 every batch had been read ahead.
    resumed = RunFolder(shutil.copytree(tmp_path / "whole", tmp_path / "resumed"))
    for step in resumed.saved_steps()[1:]:
        shutil.rmtree(resumed.checkpoint(step))
    assert last_checkpoint(resumed.path).progress.source == {"rows": ends[2]}
    assert fit(config, resumed.path, ends)["test"] == whole["test"]
    assert_same_state(resumed.path, tmp_path / "whole", atol=0)


@pytest.mark.parametrize("taken", [0, 2, 4, 5])
def test_the_shards_position_serves_any_number_of_ranks(tiny_config, taken):
    split = prepare(tiny_config).splits["train"]
    alone, pair = (
        ShardSource(split, 500, 3, 0, 1),
        [ShardSource(split, 500, 3, r, 2) for r in (0, 1)],
    )
    rows = sum(len(next(alone)) for _ in range(taken))
    state = json.loads(json.dumps(alone.state_dict()))
    assert state["rows"] == rows
    for source in pair:
        source.load_state_dict(state)
    for _ in range(alone.epoch_steps + 1):
        assert np.array_equal(next(alone).dense, np.concatenate([next(x).dense for x in pair]))
    assert pair[0].state_dict() == pair[1].state_dict() == alone.state_dict()


def test_a_best_score_under_an_earlier_definition_is_measured_again(
    tiny_config, tmp_path, monkeypatch
):
    settings = {"data.group": "C1", "train.monitor": "mrr", "train.validate_every": 2}
    config = load_config(tiny_config, settings | {"train.patience": None})
    first = train(config, tmp_path, {"train.max_steps": 2}, quiet=True)["valid"]

    def as_stored_then(progress):
        del progress["source"], progress["is_best_unmeasured"]
        valid = progress["history"][0]["valid"]
        valid.pop("groups")
        valid["mrr"] = progress["best_score"] = 1.0
        return upgrade_progress(progress)

    def only_step_2(progress):
        return as_stored_then(progress) if progress["step"] == 2 else progress

    monkeypatch.setattr("xcrossnet_rec.runs.checkpoint.stored.upgrade_progress", only_step_2)
    history = train(config, tmp_path, {"train.max_steps": 4}, quiet=True)["history"]
    assert history[0]["valid"] == first
    progress = last_checkpoint(tmp_path).progress
    assert progress.best_score == max(entry["valid"]["mrr"] for entry in history) < 1
    assert not progress.is_best_unmeasured
