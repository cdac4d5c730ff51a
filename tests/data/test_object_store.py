import os

import boto3
import deltalake
import fsspec
import numpy as np
import pyarrow as pa
import pytest
import s3fs
from moto.server import ThreadedMotoServer
from pyarrow import feather, orc, parquet

from tests.data.logs import config, contents, make_rows, prepared_from, save
from tests.data.test_file_formats import TABLE, blocks, read
from tests.retrieval.walks import config_of, walks
from xcrossnet_rec import UserError, prepare


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    """A bucket on a local S3 server, with made-up credentials."""
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    yield boto3.resource("s3", endpoint_url=endpoint).create_bucket(Bucket="clicks")
    server.stop()


def test_a_cache_in_s3_is_copied_to_each_machine(bucket, tmp_path):
    columns = {
        "when": "timestamp",
        "n": {"kind": "counter", "by": "user", "of": "label"},
        "tags": "list",
    }
    path, data = save(tmp_path / "log.csv", make_rows(90)), {"split": {"by": "time"}}
    local = prepared_from(tmp_path, path, columns, **data)
    stages = []
    for node in ("first", "second"):
        values = config(
            tmp_path, path, columns, cache="s3://clicks/cache", local_cache=tmp_path / node, **data
        )
        stages.clear()
        remote = prepare(values, report=lambda stage, *_: stages.append(stage))
        assert remote.fingerprint == local.fingerprint
        assert not list((tmp_path / node).rglob("*.rows"))
        remote.download()
        assert len(list((tmp_path / node).rglob("*.rows"))) == 3
        assert contents(remote) == contents(local)
        assert next(remote.parsed_rows("valid")).size == 9
        assert bool(stages) == (node == "first")
    assert not any("/work/" in stored.key for stored in bucket.objects.all())


def test_a_recommender_is_prepared_in_s3(bucket, tmp_path):
    remote = {"data.cache": "s3://clicks/cache", "data.local_cache": str(tmp_path / "node")}
    here, there = (prepare(config_of(tmp_path, walks(30), x)) for x in ({}, remote))
    assert there.splits["test"].popularity == here.splits["test"].popularity
    assert there.sequences.sizes == here.sequences.sizes


def test_s3(bucket, tmp_path):
    rows = make_rows(90)
    for at, name in enumerate(["0.csv.gz", "1.parquet", "2.jsonl"]):
        bucket.upload_file(save(tmp_path / name, rows[at * 30 : at * 30 + 30]), f"logs/{name}")
    bucket.put_object(Key="logs/_SUCCESS", Body=b"")
    first = prepared_from(tmp_path, "s3://clicks/logs")
    assert contents(first) == contents(prepared_from(tmp_path, rows))
    assert prepared_from(tmp_path, "s3://clicks/logs/*").path == first.path

    bucket.upload_file(save(tmp_path / "2.jsonl", rows[60:70]), "logs/2.jsonl")
    changed = prepared_from(tmp_path, "s3://clicks/logs")
    assert contents(changed) == contents(prepared_from(tmp_path, rows[:70]))
    for url in ("s3://clicks/absent.csv", "s3://absent/logs"):
        with pytest.raises(UserError, match=url):
            prepared_from(tmp_path, url)


def upload(bucket, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.upload_file(path, str(path.relative_to(folder)))


def test_a_delta_table_in_s3_is_read_through_its_log(bucket, tmp_path, monkeypatch):
    table = tmp_path / "lake/table=clicks"
    deltalake.write_deltalake(table, TABLE[:50], partition_by=["city"])
    deltalake.DeltaTable(table).delete("n < 5")
    deltalake.DeltaTable(table).create_checkpoint()
    deltalake.write_deltalake(table, TABLE[50:], mode="append")
    deltalake.DeltaTable(table).delete("n < 10")
    upload(bucket, tmp_path)
    # Only fsspec knows where the bucket is.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{os.environ['AWS_ENDPOINT_URL']}/elsewhere")
    for source in ("table=clicks", "", "table=*/*/*.parquet"):
        assert sorted(map(int, read(f"s3://clicks/lake/{source}")["n"])) == list(range(10, 90))
    assert read("s3://clicks/lake/table=clicks/city=Oslo") == read(table / "city=Oslo")

    bucket.put_object(Key="table=other/.hoodie/hoodie.properties", Body=b"")
    bucket.put_object(Key="table=other/0.csv", Body=b"n\n1\n")
    with pytest.raises(UserError, match="in Hudi's format"):
        read("s3://clicks/table=other")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rows.parquet", lambda *given: parquet.write_table(*given, row_group_size=250_000)),
        ("rows.orc", orc.write_table),
        ("rows.arrow", feather.write_feather),
    ],
)
def test_a_columnar_file_is_downloaded_once(bucket, tmp_path, monkeypatch, name, write):
    numbers = np.random.default_rng(0).integers(2**62, size=(4, 500_000))
    columns = {**dict(zip("abcd", numbers, strict=True)), "e": (numbers[0] % 9000).astype(str)}
    write(pa.table(columns), tmp_path / name)
    upload(bucket, tmp_path)
    fetched, fetch = [], s3fs.S3File._fetch_range

    def counted(*arguments):
        fetched.append(len(data := fetch(*arguments)))
        return data

    monkeypatch.setattr(s3fs.S3File, "_fetch_range", counted)
    found = blocks(f"s3://clicks/{name}", list(columns), size=2**21)
    assert sum(len(block.table) for block in found) == 500_000
    assert 0.9 < sum(fetched) / (tmp_path / name).stat().st_size < 1.1
