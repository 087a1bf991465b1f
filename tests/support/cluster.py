"""A real Ray cluster on this machine."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from tests.support.network_namespace import is_isolated

# These give each node a loopback address, disable usage statistics and require a token.
RAY_ISOLATION_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_AUTH_MODE": "token",
}


def disable_metadata_probes(home_directory):
    """Write the file in `home_directory` without which Ray queries cloud metadata services."""
    Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")


class LocalCluster:
    """A Ray `cluster` whose head node has no CPUs and whose worker nodes have one each."""

    def __init__(self, cluster):
        self._cluster, self.address, self.worker_nodes = cluster, cluster.address, []

    def add_node(self, core=None, gpus=0):
        """Add and return a node with `gpus` GPUs, pinned to the CPU at index `core` if any."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores if core is None else [sorted(cores)[core % len(cores)]])
        try:
            self.worker_nodes.append(
                self._cluster.add_node(num_cpus=1, num_gpus=gpus, **_NODE_OPTIONS)
            )
        finally:
            os.sched_setaffinity(0, cores)
        return self.worker_nodes[-1]

    def kill_node(self, node):
        """Kill every process of `node` without a graceful shutdown."""
        self.worker_nodes.remove(node)
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(node, allow_graceful=False)


_NODE_OPTIONS = {
    "resources": {"TPU": 0},
    "object_store_memory": 1 << 30,
    "include_dashboard": False,
}


@contextlib.contextmanager
def start_cluster(node_count):
    """Yield a `LocalCluster` of `node_count` worker nodes. Requires a network namespace."""
    assert is_isolated(), "run this through tests.support.network_namespace"
    with tempfile.TemporaryDirectory(prefix="ray") as home_directory:
        disable_metadata_probes(home_directory)
        environment = {
            "HOME": home_directory,
            "RAY_TMPDIR": home_directory,
            **RAY_ISOLATION_VARIABLES,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        with mock.patch.dict(os.environ, environment):
            from ray.cluster_utils import Cluster

            cluster = Cluster(True, head_node_args={"num_cpus": 0, **_NODE_OPTIONS})
            try:
                nodes = LocalCluster(cluster)
                for core in range(node_count):
                    nodes.add_node(core)
                yield nodes
            finally:
                cluster.shutdown()
