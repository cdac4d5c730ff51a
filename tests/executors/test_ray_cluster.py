"""Two real Ray nodes that share nothing but a local S3 server, one of which is killed."""

import os

import pandas as pd
import ray

from tests.data.logs import contents, encoder_bytes
from tests.data.test_object_store import bucket  # noqa: F401
from tests.executors.ray_cluster import ray_cluster
from tests.ranks import run_ranks
from xcrossnet_rec import (
    evaluate,
    export_bundle,
    load_config,
    predict,
    prepare,
    recommend,
    synth,
    train,
)

HISTORY = {"by": "user_id", "item": "item_id", "where": "clicked"}
SETTINGS = {
    "data": {
        "label": "clicked",
        "split": {"by": "time"},
        "chunk_mb": 0.1,
        "columns": {
            "time": "timestamp",
            "item_id": "category",
            "category": "category",
            "age": "number",
            "liked": {"kind": "sequence", "target": "item_id", "from_log": HISTORY},
            "rate": {"kind": "counter", "by": "item_id", "of": "clicked"},
        },
    },
    "model": {"name": "dnn", "embedding_dim": 4, "hidden": [8]},
    "train": {"max_steps": 5, "batch_size": 64, "device": "cpu", "threads": 1},
}


def files_in(folder):
    joins = [{"files": f"{folder}/{name}s.csv", "key": f"{name}_id"} for name in ("user", "item")]
    return {"data.train": f"{folder}/log", "data.joins": joins}


def train_on_a_node(environment, config, run):
    os.environ.update(environment)
    (own_disk := run.parent / f"disk-{os.environ['RANK']}").mkdir()
    os.chdir(own_disk)
    return train(config, run, {"data.local_cache": "copies"}, quiet=True)


def test_the_result_is_the_local_engines_though_a_node_is_killed(
    bucket,  # noqa: F811
    tmp_path,
    monkeypatch,
):
    for day in range(4):
        synth(400, tmp_path / "raw", day=day, tables=True)
    for path in (tmp_path / "raw").rglob("*.csv"):
        bucket.upload_file(path, f"raw/{path.relative_to(tmp_path / 'raw')}")
    config = load_config(SETTINGS, files_in("s3://clicks/raw"))
    local = prepare(config, {"data.cache": str(tmp_path / "cache")})
    config = load_config(config, {"data.cache": "s3://clicks/cache", "data.engine": "ray"})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # where this process keeps its copies

    with ray_cluster(tmp_path) as cluster:
        (victim,) = cluster.worker_nodes

        def kill_midway(stage, done, total):
            if stage == "read" and done == 1 and cluster.worker_nodes:
                assert total > 2
                cluster.remove_node(victim, allow_graceful=False)

        on_ray = prepare(config, report=kill_midway)
        assert not cluster.worker_nodes
        assert not ray.is_initialized()
        assert on_ray.fingerprint == local.fingerprint
        assert encoder_bytes(on_ray) == encoder_bytes(local)
        assert contents(on_ray) == contents(local)
        assert not list(bucket.objects.filter(Prefix=f"cache/{local.fingerprint}/work"))

        stored = {one.key: one.e_tag for one in bucket.objects.all()}
        environment = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
        config = load_config(config, {"data.engine": "local"})
        metrics, _ = run_ranks(
            2, train_on_a_node, environment, config, tmp_path / "run", per_node=1
        )
        assert metrics["steps"] == 5
        assert {one.key: one.e_tag for one in bucket.objects.all()} == stored
        assert all(list(tmp_path.glob(f"disk-{rank}/**/shards/train-*")) for rank in (0, 1))

        synth(400, tmp_path / "later", day=5, tables=True)
        days = [str(tmp_path / "raw/log"), str(tmp_path / "later/log")]
        child = load_config(config, {"train.init_from": str(tmp_path / "run"), "data.train": days})
        on_ray = prepare(child, {"data.engine": "ray"})
        assert on_ray.statistics.events.learnt_before > 1000
        assert contents(on_ray) == contents(prepare(child, {"data.cache": str(tmp_path / "cache")}))

        bundle, rows = tmp_path / "bundle", tmp_path / "later/log"
        export_bundle(tmp_path / "run", bundle)
        for engine in ("local", "ray"):
            predict(bundle, rows, tmp_path / f"{engine}.csv", ["user_id"], engine=engine)
        assert (tmp_path / "ray.csv").read_text() == (tmp_path / "local.csv").read_text()
        assert evaluate(bundle, rows, engine="ray") == evaluate(bundle, rows)
        users, rules = pd.read_csv(next(rows.iterdir()))[:5], {"max_per": {"category": 1}}
        pages = [
            recommend(bundle, users, engine=x, keep="user_id", **rules) for x in ("local", "ray")
        ]
        assert len(pages[0]) == 5 * 8  # one item of each category
        assert pages[0].equals(pages[1])
