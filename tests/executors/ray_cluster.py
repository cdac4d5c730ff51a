"""A real Ray cluster of several nodes, all on this machine's loopback."""

from contextlib import contextmanager
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ray
from ray.cluster_utils import Cluster

# A lost node is noticed in seconds, where the default takes half a minute.
_HEALTH = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}


@contextmanager
def ray_cluster(folder, nodes=2):
    """Start the nodes. Each has one core and its own `TMPDIR`, so it shares no copy of a file."""
    sizes = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    head = {"include_dashboard": False, "_system_config": _HEALTH}
    # The API server of such a cluster would contact Ray's makers, even with its reports off.
    no_api_server = patch("ray._private.node.Node.start_api_server")
    # Ray's sockets lie in its own folder, whose path must be short.
    with no_api_server, TemporaryDirectory(prefix="ray", dir="/tmp") as own:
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
