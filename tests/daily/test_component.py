from pathlib import Path

import pytest

from xcrossnet_rec.cluster.components import daily
from xcrossnet_rec.cluster.job import Job

CONFIG = str(Path(__file__).parents[2] / "configs/synthetic/daily.yaml")
PLACES = {"config": CONFIG, "out": "/shared/runs/1", "bundle": "/shared/bundle"}


def test_the_job_carries_overrides_and_options_to_every_rank():
    (role,) = daily("data.train=day.tsv", "--holdout=a b.tsv", "--afresh", j="2x4", **PLACES).roles
    job = Job.unpack(role.args[-1:])
    places = ["--out=/shared/runs/1", "--bundle=/shared/bundle"]
    assert job.arguments == ["retrain", *places, "--holdout=a b.tsv", "--afresh"]
    assert (job.nodes, job.ranks_per_node, job.config["data"]["train"]) == (2, 4, "day.tsv")


def test_mistakes_are_found_before_the_job_is_queued():
    container = {"image": "x", "mounts": "type=volume,src=claim,dst=/shared/runs"}
    with pytest.raises(SystemExit, match="/shared/bundle would be lost"):
        daily("data.train=day.tsv", **PLACES, **container)
    with pytest.raises(SystemExit, match="--holdout=VALUE"):
        daily("data.train=day.tsv", "--holdout", "late.tsv", **PLACES)
    with pytest.raises(SystemExit, match="runs in one process"):
        daily("data.train=day.tsv", "sharding.type=none", j="1x2", **PLACES)
