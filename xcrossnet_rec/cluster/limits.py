"""Find the memory and cores that this process may use, which a container can lower."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the limit, the use, and the part of the use that the system can drop.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def memory_limit() -> int:
    """Return the bytes that all the processes of this container or machine may take."""
    return min([_machine("MemTotal"), *(limit for limit, _ in _memory())])


def free_memory() -> int:
    """Return how many more bytes those processes may take."""
    free = [_machine("MemAvailable"), *(limit - used for limit, used in _memory())]
    return max(0, min(free))


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def container() -> str:
    """Return a name that is equal for the processes of one machine that share `memory_limit`."""
    limited = (str(group) for group in _groups("memory") if _limit_of(group) == memory_limit())
    return next(limited, "")


def _machine(amount: str) -> int:
    return 1024 * int(Path("/proc/meminfo").read_text().partition(f"{amount}:")[2].split()[0])


def _limit_of(group: Path) -> int | None:
    for name, _, _ in _MEMORY_FILES:
        with suppress(OSError, ValueError):
            return int((group / name).read_text())
    return None


def _memory() -> Iterator[tuple[int, int]]:
    """List each memory limit above this process, and how much of it is in use."""
    for group in _groups("memory"):
        if (limit := _limit_of(group)) is None:
            continue
        used = 0
        for _, use, droppable in _MEMORY_FILES:
            with suppress(OSError):
                used = int((group / use).read_text())
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                used -= int(counts.get(droppable, 0))
        yield limit, used


def _groups(controller: str) -> Iterator[Path]:
    """List this process's cgroup and those above it. A container may show only the top one."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / level for level in (own, *own.parents))
