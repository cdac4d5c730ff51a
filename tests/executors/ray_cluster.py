"""A real Ray cluster of several nodes, all on this machine's loopback."""

from contextlib import contextmanager
from unittest.mock import patch

import ray
from ray.cluster_utils import Cluster

from xcrossnet_rec.data.executors.ray_session import loopback_only

# A lost node is noticed in seconds, where the default takes half a minute.
_HEALTH = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}


@contextmanager
def ray_cluster(folder, nodes=2):
    """Each node has one core and a `TMPDIR` of its own, so that it shares no copy of a file."""
    sizes = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    with loopback_only():
        cluster = Cluster()
        try:
            for node in range(nodes):
                cluster.start_node = lambda name, **own: _add(cluster, folder / name, sizes | own)
                head = {"include_dashboard": False, "_system_config": _HEALTH}
                cluster.start_node(f"node-{node}", **({} if node else head))
            with patch.dict("os.environ", RAY_ADDRESS=cluster.address):
                yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def _add(cluster, disk, settings):
    disk.mkdir()
    with patch.dict("os.environ", TMPDIR=str(disk), RAY_TMPDIR="/tmp"):
        return cluster.add_node(**settings)
