"""Adds a node to the local cluster whose address is the first argument. It runs until stdin is closed."""

import sys

from server.workers.driver_worker import configure_ray

if __name__ == "__main__":
    configure_ray(None)
    from server.cluster.node import start_node

    start_node(1, head_address=sys.argv[1])
    sys.stdin.read()
