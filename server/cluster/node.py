"""Starts a Ray node on loopback. `driver_worker.configure_ray(None)` must run before this module is imported."""

import atexit
from typing import Any

from ray._private import utils as ray_utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import start_reaper

# If Ray renamed this method, the override below would silently have no effect.
if not hasattr(Node, "start_api_server"):
    raise ImportError("Unsupported Ray version: without Node.start_api_server, its dashboard cannot be disabled.")


class NodeWithoutDashboard(Node):  # type: ignore[misc]
    """A Ray node that starts no dashboard process, and whose agent serves no HTTP and collects no statistics.

    `ray.init` has no such option. With the dashboard and usage reporting both off it still starts the dashboard
    process, which queries the cloud providers' metadata addresses.
    """

    def start_api_server(self, **options: Any) -> None:
        """Skip the dashboard process, which Ray calls its API server."""

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        # Ray starts the agent with --minimal only if this function reports that the dashboard's packages are missing.
        get_dependency_error = ray_utils.get_dashboard_dependency_error
        ray_utils.get_dashboard_dependency_error = ImportError
        try:
            super().start_raylet(*arguments, **options)
        finally:
            ray_utils.get_dashboard_dependency_error = get_dependency_error


def start_node(cpu_count: int, head_address: str | None = None) -> Node:
    """Start a head node, or a node that joins `head_address`.

    The node's processes exit with the caller, which must be the leader of its own process group.
    """
    # The reaper kills the process group when its pipe closes. Otherwise Ray's agents would spend a minute trying to
    # report the node's exit.
    atexit.register(start_reaper(fate_share=False).process.stdin.close)
    params = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head_address,
        num_cpus=cpu_count,
        resources={"TPU": 0},  # TPU detection also queries a metadata address
        no_monitor=True,  # the monitor scales machines, not replicas
        include_log_monitor=False,
    )
    return NodeWithoutDashboard(params, head=head_address is None, shutdown_at_exit=False)
