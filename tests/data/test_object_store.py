import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

from tests.data.logs import config, contents, make_rows, prepared_from, save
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
        assert next(remote.clean_rows("valid")).size == 9
        assert bool(stages) == (node == "first")
    assert not any("/work/" in stored.key for stored in bucket.objects.all())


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
