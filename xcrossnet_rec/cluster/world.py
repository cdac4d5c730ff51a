"""This process's place in the job, and the few ways in which ranks talk outside a step."""

import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import comm

from xcrossnet_rec.cluster.job import HOW_TO_RESUME, LostContact
from xcrossnet_rec.config import Config
from xcrossnet_rec.embedding.planning import Cluster
from xcrossnet_rec.errors import ReportedElsewhere, UserError

T = TypeVar("T")

_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_SOURCE_LINE = re.compile(r"\[/\S+:\d+\] ")
_PEER_GONE = re.compile(r"Connection (closed|reset|refused)|Broken pipe|Read error|remote process")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    ranks_on_host: int = 1
    control: dist.ProcessGroup | None = None
    """A gloo group of its own, free while prefetched batches occupy the main one."""

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. If one rank fails, all do."""
        if self.control is None:
            return [work()]
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, self.control)
        for outcome in outcomes:
            if isinstance(outcome, UserError | OSError):
                raise self.once(outcome)
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give every rank its result or its failure."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result

    def agree(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank, which keeps its own result. If one rank fails, all do."""
        results: list[T] = []
        self.each(lambda: results.append(work()))
        return results[0]

    def once(self, error: Exception) -> Exception:
        """What to raise for an error that every rank has met, so that it is printed once."""
        return error if self.rank == 0 else ReportedElsewhere(error)

    def sum(self, values: Tensor) -> Tensor:
        """The differentiable, elementwise sum over the ranks."""
        return values if self.size == 1 else _GlobalSum.apply(values)

    def cluster(self) -> Cluster:
        on_gpu = self.device.type == "cuda"
        return Cluster(
            device=self.device.type,
            ranks=self.size,
            ranks_per_node=comm.get_local_size(self.size),
            host_memory=psutil.virtual_memory().total // self.ranks_on_host,
            gpu_memory=torch.cuda.get_device_properties(self.device).total_memory if on_gpu else 0,
        )


class _GlobalSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _GlobalSum.forward(context, *gradients)


@contextmanager
def join(config: Config) -> Iterator[World]:
    """Join the ranks that torchrun started, form a job of one, or use the caller's own group."""
    settings, size = config.train, int(os.environ.get("WORLD_SIZE", 1))
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("train.device=cuda, but torch sees no GPU. Run `xcrossnet doctor`.")
    on_gpu = settings.device != "cpu" and torch.cuda.is_available()
    world = World(torch.device("cuda" if on_gpu else "cpu"))
    with ExitStack() as stack:
        if config.sharding.type != "none" and config.model.name != "gbdt":
            stack.enter_context(_naming_lost_ranks(settings.timeout_seconds))
            world = stack.enter_context(_process_group(world, size, settings.timeout_seconds))
        elif size > 1:
            cause = "model.name=gbdt" if config.model.name == "gbdt" else "sharding.type=none"
            raise UserError(f"{cause} runs in one process, but {size} ranks were started.")
        if on_gpu:
            world = _take_gpu(world)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        cores = max(1, len(os.sched_getaffinity(0)) // world.ranks_on_host)
        torch.set_num_threads(settings.threads or min(torch.get_num_threads(), cores))
        yield world


@contextmanager
def _process_group(alone: World, size: int, timeout_seconds: int) -> Iterator[World]:
    timeout, is_ours = timedelta(seconds=timeout_seconds), not dist.is_initialized()
    backend = "nccl" if alone.device.type == "cuda" else "gloo"
    if is_ours and size > 1:
        dist.init_process_group(backend, timeout=timeout)
    elif is_ours:
        hook = sys.excepthook
        dist.init_process_group(
            backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1
        )
        sys.excepthook = hook  # torch's would mark the caller's later tracebacks "[rank0]"
    world = replace(alone, rank=dist.get_rank(), size=dist.get_world_size())
    try:
        if world.size > 1:
            world = replace(world, control=dist.new_group(backend="gloo", timeout=timeout))
        hosts = world.each(socket.gethostname)
        yield replace(world, ranks_on_host=hosts.count(hosts[world.rank]))
        if world.control is not None:
            world.each(lambda: None)  # no rank hangs up while another still talks
            dist.destroy_process_group(world.control)
    finally:
        if is_ours and size == 1:  # with peers gone, tearing down could itself hang
            dist.destroy_process_group()
            comm._INTRA_PG = comm._CROSS_PG = None  # TorchRec would hand these to the next run
    if is_ours and size > 1:
        dist.destroy_process_group()


def _take_gpu(world: World) -> World:
    """Give each rank a GPU of its own, also when several nodes share one machine."""
    hosts = world.each(socket.gethostname)
    index = hosts[: world.rank].count(hosts[world.rank])
    if torch.cuda.device_count() < world.ranks_on_host:  # the scheduler has divided the GPUs
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    gpus = world.each(lambda: str(torch.cuda.get_device_properties(index).uuid))
    if len(set(gpus)) < world.size:
        message = f"{world.size} ranks share {len(set(gpus))} GPU(s), and NCCL needs one a rank."
        raise world.once(UserError(f"{message} Start fewer ranks, or set train.device=cpu."))
    torch.cuda.set_device(index)
    return replace(world, device=torch.device("cuda", index))


@contextmanager
def _naming_lost_ranks(timeout_seconds: int) -> Iterator[None]:
    """Gloo reports a lost peer as a bare RuntimeError, which only its text tells apart."""
    try:
        yield
    except RuntimeError as error:
        if _PEER_GONE.search(str(error)):
            cause = "lost its connection to another rank, which has died or left"
        elif _TIMED_OUT.search(str(error)):
            cause = (
                f"waited {timeout_seconds} s (train.timeout_seconds) for another rank, "
                "which is stuck or cut off"
            )
        else:
            raise
        detail = _SOURCE_LINE.sub("", str(error)).splitlines()[0].split(". ")[0]
        rank = os.environ.get("RANK", 0)
        raise LostContact(f"Rank {rank} {cause} ({detail}).{HOW_TO_RESUME}") from None
