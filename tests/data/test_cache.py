import errno
import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.data.logs import (
    config,
    contents,
    encoder_bytes,
    make_rows,
    prepared_from,
    save,
    scored,
    vocabulary,
)
from xcrossnet_rec import UserError, load_config, prepare, prune
from xcrossnet_rec.cli import app
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.prepare import fitting, pieces, staging
from xcrossnet_rec.data.store import cache
from xcrossnet_rec.data.store.dataset import Prepared

ROWS = make_rows(120)
APART = {"chunk_mb": 0.008}  # beside which the parts are not small, so each is a task
SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def parts(tmp_path):
    for at in range(4):
        save(tmp_path / f"parts/{at}.csv", ROWS[at * 30 : at * 30 + 30])
    return tmp_path / "parts"


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that this process has read."""
    names, read_blocks = [], pieces.read_blocks

    def spy(file, request):
        names.append(Path(file.name).name)
        return read_blocks(file, request)

    monkeypatch.setattr(pieces, "read_blocks", spy)
    return names


def test_unchanged_input_is_a_hit_wherever_it_lies(tmp_path, parts, parsed):
    first = prepared_from(tmp_path, parts)
    assert not (first.path / "work").exists()
    copy = shutil.copytree(parts, tmp_path / "run=7/copy")
    (parts / "0.csv").touch()
    for source in (parts, copy):
        assert prepare(config(tmp_path, source, workers=1), ["train.seed=5"]).path == first.path
    assert len(parsed) == 4
    assert prepared_from(tmp_path, parts, min_count=3).fingerprint != first.fingerprint


@pytest.mark.parametrize("settled", [False, True])
def test_a_changed_input_is_never_served_stale(settled, tmp_path, parts, monkeypatch):
    if settled:  # as if the files were old enough for their digests to be remembered
        monkeypatch.setattr(cache, "_CLOCK_TICK_SECONDS", 0)
        monkeypatch.setattr(cache, "_LEAST_REMEMBERED", 0)
    before, path = prepared_from(tmp_path, parts), parts / "1.csv"
    assert any((tmp_path / "cache").glob("digests/*")) or not settled
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"\n0,", b"\n1,", 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = prepared_from(tmp_path, parts)
    totals = [sum(split.positives for split in one.splits.values()) for one in (before, after)]
    assert totals[1] == totals[0] + 1


def test_a_renamed_partition_is_another_input(tmp_path):
    rows = [{"label": at % 2} for at in range(40)]
    folder = save(tmp_path / "table/city=Oslo/0.csv", rows).parent
    for city in ("Oslo", "Lima"):
        folder = folder.rename(folder.with_name(f"city={city}"))
        prepared = prepared_from(tmp_path, folder.parent, {"city": "category"})
        assert vocabulary(prepared, "city") == {city: 1}


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, parts):
    expected = contents(prepared_from(tmp_path / "other", parts))

    def overwrite(stage, done, total):
        if (stage, done) == ("read", 0):
            save(parts / "2.csv", ROWS[:7])

    with pytest.raises(UserError, match=r"2\.csv changed while it was read"):
        prepare(config(tmp_path, parts), report=overwrite)
    save(parts / "2.csv", ROWS[60:90])
    assert contents(prepared_from(tmp_path, parts)) == expected


def die_at(values, moment):
    def report(stage, done, total):
        if (stage, done) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    prepare(values, report=report)


@pytest.mark.parametrize(
    ("moment", "left"), [(("read", 2), ["2.csv", "3.csv"]), (("encode", 1), [])]
)
def test_a_killed_run_is_continued(moment, left, tmp_path, parts, parsed):
    values = config(tmp_path, parts, workers=1, **APART)
    process = SPAWN.Process(target=die_at, args=(values, moment))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (entry,) = (path.parent for path in (tmp_path / "cache").glob("*/work"))
    with pytest.raises(UserError, match="holds no prepared data"):
        Prepared.open(entry)
    continued = prepare(values)
    assert parsed == left
    assert contents(continued) == contents(prepared_from(tmp_path / "other", parts))


def prepare_in_step(values, barrier, log):
    read_blocks = pieces.read_blocks

    def in_step(file, request):
        barrier.wait(60)  # passes only while each process holds a file
        with log.open("a") as lines:
            print(Path(file.name).name, file=lines)
        return read_blocks(file, request)

    pieces.read_blocks = in_step
    assert sum(split.rows for split in prepare(values).splits.values()) == len(ROWS)


def test_processes_share_the_work_and_do_it_once(tmp_path, parts, parsed):
    values, log = config(tmp_path, parts, workers=1, **APART), tmp_path / "log"
    arguments = (values, SPAWN.Barrier(2), log)
    processes = [SPAWN.Process(target=prepare_in_step, args=arguments) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert sorted(log.read_text().split()) == [f"{at}.csv" for at in range(4)]
    assert not any((tmp_path / "cache").glob("*/work"))
    shared = prepare(values)
    assert not parsed
    assert contents(shared) == contents(prepared_from(tmp_path / "other", parts))


def test_a_full_disk_and_a_damaged_entry(tmp_path, parts, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(UserError, match=r"Cannot write to the cache .*No space left"):
            prepared_from(tmp_path, parts)
    prepared = prepared_from(tmp_path, parts)
    os.truncate(prepared.encoder_path / "vocabulary-0.arrow", 100)
    with pytest.raises(UserError, match="damaged"):
        Encoder.load(prepared.encoder_path)
    os.truncate(prepared.path / "shards/train-0.rows", 10)
    with pytest.raises(UserError, match="cut short"):
        contents(prepared)
    with pytest.raises(UserError, match="damaged"):
        prepared_from(tmp_path, parts)


@pytest.mark.parametrize("max_size", [None, 12])
def test_counts_in_partitions_give_the_same_vocabularies(max_size, tmp_path, monkeypatch):
    def lineage(folder):
        parent, encoders = None, []
        for day in range(2):
            data = {"max_size": max_size, "max_waiting": 3, "chunk_mb": 0.001, "init_from": parent}
            rows = [{"label": x["label"], "user": x["user"]} for x in make_rows(900, day)]
            prepared = prepared_from(folder / str(day), rows, {"user": "category"}, **data)
            parent = shutil.copytree(prepared.encoder_path, folder / f"run{day}/encoder").parent
            encoders.append(encoder_bytes(prepared))
        return encoders

    whole, parts = lineage(tmp_path / "whole"), []
    merge = fitting._CountedTable.merge
    monkeypatch.setattr(fitting, "PARTITION_KEYS", 70)
    monkeypatch.setattr(
        fitting._CountedTable, "merge", lambda x, task: parts.append(task) or merge(x, task)
    )
    assert lineage(tmp_path / "parts") == whole
    assert len(parts) >= 4


def test_a_large_file_is_read_in_pieces(tmp_path, parsed, monkeypatch):
    whole = prepared_from(tmp_path / "whole", ROWS)
    monkeypatch.setattr(staging, "PIECE_BYTES", 1500)
    pieces = prepared_from(tmp_path / "pieces", ROWS)
    assert len(parsed) > 3
    assert (contents(pieces), encoder_bytes(pieces)) == (contents(whole), encoder_bytes(whole))


def test_prune_spares_what_is_recent_in_use_or_not_its_own(tmp_path, parts):
    old, recent = (prepared_from(tmp_path, parts, min_count=count).path for count in (1, 2))
    in_use = prepared_from(tmp_path, parts, min_count=3).splits["train"]
    foreign = tmp_path / "cache" / ("f" * 32)
    foreign.mkdir()
    long_ago = time.time() - 10 * 86_400
    for path in (old / "in-use.lock", in_use.folder.folder.parent / "in-use.lock", foreign):
        os.utime(path, (long_ago, long_ago))
    result = CliRunner().invoke(app, ["prune", str(tmp_path / "cache"), "--dry-run"])
    assert "1 of 3 entries would be removed" in result.output
    outcomes = {entry.path: entry.outcome for entry in prune(tmp_path / "cache", days=7)}
    assert outcomes == {old: "removed", recent: "recent", in_use.folder.folder.parent: "in use"}
    assert [path.exists() for path in (old, recent, foreign)] == [False, True, True]
    assert prepared_from(tmp_path, parts, min_count=1).path == old


def test_the_command_prints_figures_beside_the_published(tmp_path):
    rows = [{"label": int(at < 25), "[b]old": at % 5 or None} for at in range(100)]
    published = {"source": "A paper", "rows": {"train": 36_672_493}, "table_rows": 910_747}
    values = config(tmp_path, save(tmp_path / "a.csv", rows), {"[b]old": "category"})
    values["data"] |= {"published": published, "split": {"by": "order"}}
    (tmp_path / "a.yaml").write_text(load_config(values).to_yaml())
    lines = CliRunner().invoke(app, ["prepare", str(tmp_path / "a.yaml")]).output.splitlines()
    assert {
        "[b]old category 6 20.00% 0.00% 0.00% 0.00%",
        "train rows 80 36,672,493",
        "train positive rate 31.250%",
        "table rows 6 910,747",
    } <= {" ".join(line.split()) for line in lines}


def test_version_1_still_opens(tmp_path):
    """The sample was prepared from its rows.csv, which is synthetic."""
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/prepared-v1", tmp_path / "v1")
    prepared = Prepared.open(sample)
    stored = contents(prepared)["valid"]
    assert len(stored) == 40
    for found, expected in zip(scored(prepared, sample / "rows.csv"), stored, strict=True):
        assert found[1] == pytest.approx(expected[1], abs=1e-6)
        assert (found[0], *found[2:]) == (expected[0], *expected[2:])
    Encoder.load(prepared.encoder_path).save(tmp_path / "copy")
    assert Encoder.load(tmp_path / "copy").history("user").counts.sum() == 40
    manifest = sample / "prepared.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 9'))
    with pytest.raises(UserError, match="format version 9"):
        Prepared.open(sample)
