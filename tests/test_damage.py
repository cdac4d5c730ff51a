"""One flipped bit in a stored file gives a message, and never another result or a crash."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd
import pytest

import xcrossnet_rec as xc
from tests.formats.test_projects import open_project
from xcrossnet_rec.checksums import once_if_large
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.runs import recalibration


def flipped(path, count, among=lambda byte: True):
    """Yield with one bit flipped, and then another. The file ends as it began."""
    content, random = path.read_bytes(), np.random.default_rng(0)
    for place in random.choice([at for at, byte in enumerate(content) if among(byte)], count):
        changed = bytearray(content)
        changed[place] ^= 1 << random.integers(8)
        path.unlink()  # it may still be mapped
        path.write_bytes(changed)
        yield
    path.unlink()
    path.write_bytes(content)


def is_digit(byte):
    return chr(byte) in "0123456789"


@pytest.fixture
def run(tmp_path, monkeypatch):
    open_project("project-v2", tmp_path, monkeypatch)
    xc.train("config.yaml", "run", {"model.name": "lr", "data.cache": "new"}, quiet=True)
    return Path("run")


def test_every_file_of_an_encoder_is_checked_even_after_forget(run):
    child = {"model.name": "lr", "train.init_from": "run", "data.train": "day-2.csv"}
    shutil.copytree(run / "encoder", run / "parent/encoder")
    key = Encoder.load(run / "encoder").spec.reading.group
    assert xc.forget(run, key, pd.read_csv("rows.csv")[key][:1])
    (run / "encoder/forgotten.json").unlink()  # which an entry of the cache need not have
    entry = xc.prepare("config.yaml", {"model.name": "lr", "data.cache": "new"}).path
    xc.export_bundle(run, "bundle")
    xc.prepare("config.yaml", child | {"train.init_from": "run/parent"})
    assert not list(run.rglob(".*encoder*"))

    kinds = set()
    for path in sorted((run / "encoder").glob("*.*")):
        uses = [lambda: xc.forget(run, key, "x")]
        if (kind := path.stem.partition("-")[0]) not in kinds:
            uses += [lambda: xc.prepare("config.yaml", child)]
            is_exported = kind not in ("history",)
            uses += [lambda: xc.export_bundle(run, "bundle")] * is_exported
        kinds.add(kind)
        for folder, own in ((run, uses), (entry, [lambda: Prepared.open(entry)])):
            for _ in flipped(folder / "encoder" / path.name, 1):
                for use in own:
                    with pytest.raises(xc.UserError, match=rf"{path.name} is (missing or )?dam"):
                        use()
    of_state = {"history", "latest", "timeline", "last"}
    assert kinds == {"encoder", "vocabulary", "side", "items", *of_state}

    def continued():  # in a new cache, since stages that a failed try finished are not run again
        xc.prepare("config.yaml", child | {"data.cache": mkdtemp(dir=".")})

    of_run = [lambda: xc.forget(run, key, "y"), continued]
    for folder, uses in ((entry, [lambda: Prepared.open(entry)]), (run, of_run)):
        paths = sorted(folder.glob("encoder/events/*"))
        assert len(paths) > 2
        for path, use in ((path, use) for path in paths for use in uses):
            for _ in flipped(path, 1):
                with pytest.raises(xc.UserError, match=rf"{path.name} is (missing or )?dam"):
                    use()

    xc.prepare("config.yaml", {"model.name": "lr", "data.cache": "new"})  # `forget` removed it
    recalibration.write(run, Encoder.load(run / "encoder").layout.outcomes)
    for path, use in {
        run / "encoder/encoder.json": lambda: Encoder.load(run / "encoder"),
        run / "recalibration.json": lambda: recalibration.read(run),
        entry / "prepared.json": lambda: Prepared.open(entry),
        next(entry.glob("samples/valid*")): lambda: list(Prepared.open(entry).parsed_rows("valid")),
        Path("bundle/items.arrow"): lambda: xc.load("bundle"),
    }.items():
        for _ in flipped(path, 5, is_digit):
            with pytest.raises(xc.UserError, match=path.name):
                use()


def test_an_encoder_without_checksums_is_validated(tmp_path):
    stored = Path(__file__).parent / "formats/project-v2/runs/finished/encoder"
    folder = shutil.copytree(stored, tmp_path / "encoder")

    def values():
        found = Encoder.load(folder).vocabularies.values()
        return [(x.values.take(x.rows).to_pylist(), x.keys.tolist()) for x in found]

    expected = values()
    for _ in flipped(folder / "vocabulary-0.arrow", 60):
        with suppress(xc.UserError):
            assert values() == expected
    for _ in flipped(folder / "side-0.arrow", 40):
        with suppress(xc.UserError):
            for table in Encoder.load(folder).side_tables.values():
                assert len(table.to_pylist()) == len(table)


def test_a_large_file_is_read_again_only_once_it_changes(tmp_path):
    reads, path = [], tmp_path / "large"
    read = once_if_large(reads.append)
    for size in (2**25, 2**25 + 1):
        with path.open("wb") as file:
            file.truncate(size)
        read(path), read(path)
    assert len(reads) == 2
