"""A container's limits, read from cgroup files as both versions lay them out."""

import pytest
import torch

from xcrossnet_rec.cluster import limits
from xcrossnet_rec.cluster.world import join

MB = 2**20
LAYOUTS = {
    "version 2, limited above the process": (
        "0::/job/task\n",
        {
            "job/task/memory.max": "max\n",
            "job/task/cpu.max": "max 100000\n",
            "job/memory.max": f"{64 * MB}\n",
            "job/memory.current": f"{60 * MB}\n",
            "job/memory.stat": f"anon 1\ninactive_file {20 * MB}\n",
            "job/cpu.max": "50000 100000\n",
        },
    ),
    "version 1, in a container that is told its path on the host": (
        "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/\n",
        {
            "memory/memory.limit_in_bytes": f"{64 * MB}\n",
            "memory/memory.usage_in_bytes": f"{60 * MB}\n",
            "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MB}\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
            "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_plan_and_the_threads_obey_a_container(tiny_config, tmp_path, monkeypatch, layout):
    memberships, files = LAYOUTS[layout]
    for name, text in (files | {"own": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    train = tiny_config.train.model_copy(update={"threads": None})
    try:
        with join(tiny_config.model_copy(update={"train": train})) as world:
            assert world.cluster().host_memory == 64 * MB
            assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)
    assert limits.free_memory() == 24 * MB
