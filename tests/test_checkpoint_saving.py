"""Saving while training goes on, and on file systems that do not let go of a file."""

import errno
import os
import threading

import pytest
import torch

from tests.ranks import run_ranks
from tests.training.runs import assert_same_state, last_checkpoint, last_state
from xcrossnet_rec import UserError, load_config, train
from xcrossnet_rec.cluster import limits
from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.runs.checkpoint import snapshot, transfer
from xcrossnet_rec.runs.checkpoint.manager import CheckpointManager
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.progress import Progress


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path)


@pytest.fixture
def manager(run, monkeypatch):
    monkeypatch.setattr(snapshot, "SMALLEST_BYTES", 0)
    return CheckpointManager(run, 1, World(torch.device("cpu")))


@pytest.fixture
def slow_disk(monkeypatch):
    """Writes wait until this event is set."""
    is_free, save_file = threading.Event(), transfer.save_file
    monkeypatch.setattr(transfer, "save_file", lambda *a: is_free.wait(20) and save_file(*a))
    return is_free


def state_of(weights):
    return {"weights": transfer.Pieces.whole(weights)}


def test_training_goes_on_while_its_earlier_state_is_written(run, manager, slow_disk):
    weights, progress = torch.ones(3), Progress(step=1)
    with manager.saving(state_of(weights)):
        manager.start_saving(state_of(weights), progress)
        weights += 1
        progress.step += 1
        progress.history.append({"step": 2})
        assert run.saved_steps() == []
        slow_disk.set()
    assert last_state(run.path)["weights"].tolist() == [1, 1, 1]
    assert last_checkpoint(run.path).progress == Progress(step=1)


def test_a_write_is_finished_when_an_error_ends_the_run(run, manager, slow_disk):
    with pytest.raises(ZeroDivisionError), manager.saving():
        manager.start_saving(state_of(torch.ones(3)), Progress(step=1))
        threading.Timer(0.05, slow_disk.set).start()
        raise ZeroDivisionError
    assert run.saved_steps() == [1]


def test_without_room_for_a_copy_the_save_is_waited_for(run, manager, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 20)
    with manager.saving():
        manager.start_saving(state_of(torch.ones(3)), Progress(step=1))
        assert run.saved_steps() == [1]


def test_a_write_that_fails_ends_the_run_and_keeps_the_checkpoint_before(run, manager, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    manager.save(state_of(torch.ones(3)), Progress(step=1))
    monkeypatch.setattr(transfer, "save_file", no_room)
    with pytest.raises(UserError, match=r"step 2 .*No space left"), manager.saving():
        manager.start_saving(state_of(torch.ones(3)), Progress(step=2))
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000000001"]


def train_both_ways(config, folder):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    snapshot.SMALLEST_BYTES, threads, save_file = 0, set(), transfer.save_file
    transfer.save_file = lambda *a: threads.add(threading.current_thread().name) or save_file(*a)
    train(config, folder / "waiting", {"checkpoint.background": False}, quiet=True)
    assert threads == {"MainThread"}
    train(config, folder / "background", quiet=True)
    assert threads > {"MainThread"}


def test_two_ranks_save_the_same_in_the_background(tiny_config, tmp_path):
    often = {"train.max_steps": 8, "checkpoint.every_steps": 3, "checkpoint.keep": 3}
    run_ranks(2, train_both_ways, load_config(tiny_config, often), tmp_path)
    assert_same_state(tmp_path / "waiting", tmp_path / "background", atol=0)
    waiting, background = (RunFolder(tmp_path / name) for name in ("waiting", "background"))
    for name in ("rank0-0.safetensors", "rank1-0.safetensors"):
        ours, theirs = (run.checkpoint(6) / name for run in (waiting, background))
        assert ours.read_bytes() == theirs.read_bytes()


def test_files_that_nfs_keeps_do_not_stop_pruning(run, manager, monkeypatch):
    unlink = os.unlink

    def unlink_while_open(name, *, dir_fd=None):
        """As an NFS client does with a file that one of its processes has open."""
        if str(name).startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        if not str(name).endswith(".safetensors"):
            return unlink(name, dir_fd=dir_fd)
        return os.rename(name, ".nfs0001", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_while_open)
        for step in (1, 2, 2, 3):
            manager.save(state_of(torch.ones(3)), Progress(step=step))
        assert run.saved_steps() == [3] and not any(run.checkpoint(3).glob(".nfs*"))
        assert any(run.checkpoints.rglob(".nfs*"))
    manager.save(state_of(torch.ones(3)), Progress(step=4))
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-000000004"]
