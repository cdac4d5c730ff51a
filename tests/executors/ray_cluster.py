"""A real Ray cluster of several nodes, all on this machine's loopback."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory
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
    head = {"include_dashboard": False, "_system_config": _HEALTH}
    # Ray's sockets lie in its own folder, whose path must be short.
    with loopback_only(), TemporaryDirectory(prefix="ray", dir="/tmp") as own:
        cluster = Cluster()
        try:
            for node in range(nodes):
                (disk := folder / f"node-{node}").mkdir()
                with patch.dict("os.environ", TMPDIR=str(disk), RAY_TMPDIR=own):
                    cluster.add_node(**sizes, **({} if node else head))
            with patch.dict("os.environ", RAY_ADDRESS=cluster.address, RAY_TMPDIR=own):
                yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
