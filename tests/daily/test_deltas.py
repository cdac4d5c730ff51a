"""Deltas in the ledger, with made-up updates. `tests/streaming` has those of a real trainer."""

import shutil
from copy import copy, deepcopy
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import xcrossnet_rec as xc
from benchmarks.ledger_kills import ITEMS, USER, USERS, Shop, day_rows, killed
from xcrossnet_rec.bundle import ledger as ledger_module
from xcrossnet_rec.bundle.files import BundleFiles
from xcrossnet_rec.bundle.ledger import Ledger
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import Manifest, StoredFile
from xcrossnet_rec.bundle.replacement import writing
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export import building, compaction, side_tables
from xcrossnet_rec.export.delta_builder import Update
from xcrossnet_rec.export.publisher import Publisher, Superseded
from xcrossnet_rec.export.row_deltas import TableWriter
from xcrossnet_rec.live.sqlite_store import SqliteStore
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.serving.live import LiveBundle
from xcrossnet_rec.serving.metrics import ServerMetrics

ROWS = [{"user": x, "item": y, "when": "2024-04-01 10:00:00"} for x in USERS for y in ITEMS]


@pytest.fixture(autouse=True)
def deltas_of_any_size(monkeypatch):
    monkeypatch.setattr(compaction, "SMALLEST_SNAPSHOT", 0)
    monkeypatch.setattr(compaction, "LARGEST_SHARE", 100)
    monkeypatch.setattr(compaction, "MOST_DELTAS", 3)


class Table:
    """A table in memory, as export reads one."""

    def __init__(self, values):
        self.values, (self.rows, self.width) = values, values.shape

    def take(self, ids):
        return self.values[ids]

    def chunks(self, _=None):
        return [self.values]


class Trainer:
    """Changes day 1's weights at random, and publishes them."""

    def __init__(self, shop):
        self.shop, self.run = shop, TrainedRun(shop.runs / "1")
        self.run.tables = {k: Table(x.read(0, x.rows)) for k, x in self.run.tables.items()}
        self.publisher, self.encoder = Publisher(shop.bundle, shop.runs / "1"), self.run.encoder
        self.first, self.draw = self.publisher.snapshot().number, np.random.default_rng(0)
        self.publisher.resume()
        self.steps = count()

    def update(self, decay=1.0, encoder=None):
        rows = {}
        for name, table in self.run.tables.items():
            rows[name] = np.unique(self.draw.integers(table.rows, size=self.draw.integers(4)))
            table.values *= decay
            table.values[rows[name]] += float(self.draw.normal(0, 0.2))
        for weight in self.run.model.parameters():
            weight.data += float(self.draw.normal(0, 0.02))
        self.encoder = encoder or self.encoder
        values = {name: self.run.tables[name].values[own].numpy() for name, own in rows.items()}
        dense, name = deepcopy(self.run.model.state_dict()), f"step {next(self.steps)}"
        return Update(name, dense, rows, values, decay=decay, encoder=encoder)

    def publish(self, **changes):
        return self.publisher.delta(self.update(**changes))

    def exported(self, folder):
        """Return the scores of a full export of the weights as they are now."""
        folder.mkdir()
        run = copy(self.run)
        run.encoder = encoder = self.encoder
        building.build_bundle(run, TableWriter(), None, folder)
        side_tables.store(folder, shipped_tables(encoder.folder, encoder.side_tables))
        return scores(folder)


@pytest.fixture
def trainer(shop):
    return Trainer(shop)


def scores(bundle):
    return xc.load(bundle).predict(ROWS)


def deltas(bundle, of="tables.bin"):
    return sorted(path.name for path in bundle.glob(f"{of}.delta-*"))


@pytest.fixture(scope="module")
def later(two_deployed_days, tmp_path_factory):
    """The encoders after an hour or two of days 2 and 3, in which only some keys' state changes."""
    shop = Shop(shutil.copytree(two_deployed_days[1], tmp_path_factory.mktemp("later") / "shop"))
    for day in (2, 3):
        day_rows(day).head(40).to_csv(shop.file(day), index=False)
        parent = {"train.init_from": str(shop.runs / str(day - 1)), "train.max_steps": 0}
        xc.train(shop.config(day), shop.runs / str(day), parent, quiet=True)
    return [Encoder.load(shop.runs / day / "encoder") for day in "23"]


def server_of(bundle):
    return LiveBundle(bundle, 1, ServerMetrics(), SqliteStore(None))


def test_deltas_score_as_a_full_export_through_merges_and_snapshots(
    shop, trainer, later, tmp_path, monkeypatch
):
    server, lengths = server_of(shop.bundle), []
    for step in range(9):
        monkeypatch.setattr(compaction, "LARGEST_SHARE", 0 if step == 7 else 100)
        encoder = later[step // 3] if step in (1, 4) else None
        trainer.publish(decay=0.9 if step % 2 else 1.0, encoder=encoder)
        lengths.append(len(deltas(shop.bundle)))
        server.refresh()
        if step in (6, 8):
            expected = pytest.approx(trainer.exported(tmp_path / str(step)), abs=1e-6)
            assert server.current.score_rows(ROWS, None).predictions[:, 0] == expected
            assert deltas(shop.bundle, "side-*")
            copied = shutil.copytree(shop.bundle, tmp_path / f"copy-{step}")
            rows = day_rows(30).assign(when=ROWS[0]["when"]).head(len(ROWS))
            rows[["user", "item"]] = [(row["user"], row["item"]) for row in ROWS]
            assert list(xc.predict(copied, rows).probability) == expected
    assert lengths[:3] == [1, 2, 3] and max(lengths) == 3 and lengths[7:] == [0, 1]
    assert not (shop.bundle / "model.onnx").exists()
    with pytest.raises(UserError, match="export the stream's run"):
        xc.export_bundle(shop.bundle, tmp_path / "other", triton=tmp_path / "triton")


def test_a_delta_reads_writes_and_traces_only_what_has_changed(shop, trainer, monkeypatch):
    server, _ = server_of(shop.bundle), trainer.publish()
    server.refresh()
    inodes = {path.name: path.stat().st_ino for path in shop.bundle.iterdir()}
    hashed, of = set(), StoredFile.of
    monkeypatch.setattr(StoredFile, "of", lambda path: (hashed.add(path.name), of(path))[1])
    monkeypatch.setattr(torch.onnx, "export", None)
    version = trainer.publish()
    server.refresh()
    assert server.current.id == version.id
    new = {x.name for x in shop.bundle.iterdir() if inodes.get(x.name) != x.stat().st_ino}
    assert (
        hashed == {"tables.bin.delta-2", "network.onnx", "weights.bin"} >= new - {"manifest.json"}
    )
    assert version.added_bytes == sum((shop.bundle / name).stat().st_size for name in hashed & new)


def test_a_server_refuses_a_bad_delta_and_catches_up(shop, trainer):
    server = server_of(shop.bundle)
    before = server.current
    trainer.publish(), trainer.publish()
    first, second = (shop.bundle / name for name in deltas(shop.bundle))
    content = second.read_bytes()
    harms = {
        "checksum": lambda: second.write_bytes(bytes([content[0] ^ 1]) + content[1:]),
        "missing": second.unlink,
        "out of order": lambda: (
            second.write_bytes(first.read_bytes()),
            first.write_bytes(content),
        ),
    }
    for cause, harm in harms.items():
        harm()
        with pytest.raises(UserError, match=cause):
            xc.load(shop.bundle)
        server.refresh()
        assert server.current is before
    version = trainer.publish()
    server.refresh()
    assert server.current.id == version.id


def test_damage_to_the_kept_version_calls_for_a_snapshot(shop, trainer):
    expected = scores(shop.bundle)
    kept = Ledger.read(shop.bundle).folder_of(trainer.publish())
    (kept / "tables.bin.delta-1").write_bytes(b"lost")
    assert trainer.publish() is None
    trainer.publisher.snapshot(), trainer.publisher.resume()
    assert scores(shop.bundle) == pytest.approx(expected, abs=1e-6)
    assert trainer.publish() is not None


def test_a_stream_never_undoes_a_rollback(shop, trainer, later):
    first, expected = trainer.publish(), scores(shop.bundle)
    last = trainer.publish(encoder=later[0])
    held = trainer.update()
    for only in (None, "model", "state"):
        xc.roll_back(shop.bundle, first.number, only=only)
        assert only or scores(shop.bundle) == pytest.approx(expected)
        with pytest.raises(Superseded, match=f"--to {last.number}`"):
            trainer.publisher.delta(held)
        with pytest.raises(Superseded):  # nor does one that was started again
            Publisher(shop.bundle, shop.runs / "1").snapshot()
        xc.roll_back(shop.bundle, last.number)
    xc.export_bundle(shop.bundle, shop.bundle, items=shop.prices(item3=9.0), key="item")
    assert set(trainer.publisher.delta(held).parts) == {"model", "state", "catalogue"}
    xc.roll_back(shop.bundle, 1)
    xc.export_bundle(shop.runs / "1", shop.bundle)
    assert trainer.publish() is None and trainer.publisher.snapshot()


def test_a_forgotten_user_leaves_every_delta_and_comes_back_in_none(shop, trainer, later):
    second, third = later
    older = trainer.publish(encoder=second)
    others = shop.scores(USERS[0])
    xc.forget(shop.bundle, "user", [USER])
    assert shop.scores(USERS[0]) == others
    trainer.publish(encoder=third)  # which still holds the user
    assert not [path for path in shop.holders() if path.startswith("bundle")]
    assert shop.scores() == shop.scores("a stranger")
    xc.roll_back(shop.bundle, older.number)
    assert shop.scores() == shop.scores("a stranger") and shop.scores(USERS[0]) == others


def test_a_killed_publication_leaves_the_old_version_or_the_new(shop, trainer, tmp_path):
    for _ in range(3):
        trainer.publish()
    update = trainer.update()
    outcomes = [scores(shop.bundle).tolist(), trainer.exported(tmp_path / "full").tolist()]
    seen = set()
    for at in count(0, 2):
        is_killed = killed(lambda: trainer.publisher.delta(update), at, in_scratch=99)
        found = scores(shop.bundle)
        (outcome,) = (
            at for at, one in enumerate(outcomes) if found == pytest.approx(one, abs=1e-6)
        )
        (serving,) = (one for one in xc.versions(shop.bundle) if one.is_serving)
        assert (serving.number, serving.id) == (trainer.first + 3 + outcome, Bundle(shop.bundle).id)
        seen.add(outcome)
        with writing(shop.bundle):  # which clears up, so that the next trial counts alike
            pass
        if outcome or not is_killed:
            break
    assert seen == {0, 1} and is_killed


def test_a_stream_counts_as_one_model_whose_older_versions_thin_out(tmp_path):
    def version(number, command, run):
        lineage, made = ledger_module.Lineage(model=tmp_path / run), 60.0 * number
        keys = {"id": "", "run_id": "", "parts": {"model": number}, "lineage": lineage}
        return ledger_module.Version(number=number, made=made, command=command, **keys)

    ledger = Ledger(bundle=tmp_path, versions=[version(1, "retrain", "day")])
    for number in range(2, 5000):
        ledger.versions.append(version(number, "stream", "stream"))
        ledger.drop_old_versions()
    minutes_old = [4999 - one.number for one in ledger.versions]
    assert minutes_old == [4998, 4997, 3559, 2119, 679, 139, 79, 29, 19, *range(9, -1, -1)]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_retrain_ships_the_rows_that_changed_and_model_onnx_reads_them(quantize, shop, tmp_path):
    """The day brings new users, so the first table grows and all the others move."""
    xc.export_bundle(shop.runs / "1", shop.bundle, quantize=quantize)
    rows = day_rows(2)
    rows = rows[rows.user.isin(USERS[:6])].reset_index(drop=True)
    rows.loc[:3, "user"] = ["new", "newer"] * 2
    rows.to_csv(shop.file(2), index=False)
    shop.retrain(2, quantize=quantize)
    assert deltas(shop.bundle) and deltas(shop.bundle, "side-*")
    layout = Manifest.read(shop.bundle).tables["tables.bin"]
    assert layout.resized[0] == layout.sizes[0] + 2

    full = xc.export_bundle(shop.runs / "2", tmp_path / "full", quantize=quantize).path
    assert not deltas(full, "*") and scores(shop.bundle) == pytest.approx(scores(full), abs=1e-6)
    users = np.array([[user, "3"] for user in ("new", "newer", *USERS)], object)
    feed = {"categories": users, "numbers": np.ones((len(users), 4), np.float32)}
    feed["sequence_0"] = np.array([["1", "5"]] * len(users), object)
    found, expected = (
        onnxruntime.InferenceSession(x / "model.onnx").run(["probability"], feed)[0]
        for x in (shop.bundle, full)
    )
    assert found == pytest.approx(expected, abs=1e-6)


def test_rows_that_only_decayed_are_left_out_unless_a_snapshot_is_smaller(
    shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(compaction, "LARGEST_SHARE", 0.5)
    xc.export_bundle(shop.runs / "1", shop.bundle)
    tables = {k: Table(x.read(0, x.rows)) for k, x in TrainedRun(shop.runs / "1").tables.items()}
    for table in [*tables.values()] * 7:
        table.values *= 0.99
    tables["item"].values[[2, 5]] += 1e-4
    writer, files = TableWriter(served=shop.bundle), BundleFiles(tmp_path)
    (delta,) = files.embeddings("tables.bin", writer.write(tmp_path / "tables.bin", tables)).deltas
    assert delta.addresses.tolist() == [2**32 + 2, 2**32 + 5]
    assert delta.scale == pytest.approx(0.99**7)

    tables["item"].values += 1
    (other := tmp_path / "other").mkdir()
    writer.write(other / "tables.bin", tables)
    assert [path.name for path in other.iterdir()] == ["tables.bin"]


def test_an_earlier_releases_tables_get_no_delta(tmp_path):
    writer = TableWriter(served=Path(__file__).parent.parent / "formats/bundle-v1")
    assert writer.write(tmp_path / "tables.bin", {"item": Table(torch.ones(3, 4))}).rows == 3


def test_a_day_that_is_given_again_brings_no_new_model(shop):
    shutil.copy(shop.file(1), shop.file(2))
    assert shop.retrain(2).summary.endswith("with nothing new.")
    assert [one.model for one in xc.versions(shop.bundle)] == [1, 2, 2]
