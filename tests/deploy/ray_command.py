"""The `ray` command of the sandbox: Ray's own, except for `ray start --address`.

The tests restrict Ray to loopback with `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0`, under which that one
command exits with an error. So Ray parses its options, and the node is then started as
`ray.cluster_utils.Cluster.add_node` starts one, with the token from the container's environment.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.scripts import scripts


def join_cluster(options):
    """Start a node with the parsed `options` of `ray start`."""
    parameters = RayParams(
        gcs_address=options["address"],
        num_cpus=options["num_cpus"],
        node_manager_port=options["node_manager_port"],
        resources={"TPU": 0},
        object_store_memory=1 << 27,
        min_worker_port=0,
        max_worker_port=0,
    )
    Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)
    if options["block"]:
        signal.pause()


if __name__ == "__main__":
    if sys.argv[1] == "start" and "--head" not in sys.argv:
        join_cluster(scripts.start.make_context("start", sys.argv[2:]).params)
    else:
        scripts.main()
