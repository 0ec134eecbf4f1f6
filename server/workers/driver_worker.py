"""The driver process's entry point. Ray reads its environment variables at import, so they are set before that."""

import asyncio
import os
import secrets
import signal

from ..errors import StartupError
from ..ipc.channel import ParentChannel
from ..ipc.cluster_messages import RAY_MISSING_MESSAGE, DeployRequest, ToDriverMessage
from ..ipc.engine_messages import StartupFailure

DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # the router shares the driver's state without locks
    "RAY_SERVE_LOG_TO_STDERR": "0",
}
# Despite its name, this applies on Linux. Without it, Ray replaces 127.0.0.1 with the address that routes to 8.8.8.8.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
LOCAL_CLUSTER_ENVIRONMENT = {
    "RAY_AUTH_MODE": "token",  # otherwise any local user could run code as the server's user
    "RAY_worker_niceness": "0",  # engines inherit it
    # These reduce Ray's background CPU use, which competes with the engines.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
}


def configure_ray(address: str | None) -> None:
    os.environ.update(DRIVER_ENVIRONMENT)
    if address is None or address.startswith(("127.0.0.1:", "localhost:")):
        os.environ.update(LOOPBACK_ENVIRONMENT)
    if address is None:
        os.environ.update(LOCAL_CLUSTER_ENVIRONMENT)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    else:
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # each attempt at a wrong address takes 40 s


def main() -> None:
    channel: ParentChannel[ToDriverMessage] = ParentChannel(ToDriverMessage)
    os.setsid()  # otherwise a signal to the API server's process group would stop Ray before requests have drained
    deploy_request = channel.receive()
    assert isinstance(deploy_request, DeployRequest)
    configure_ray(deploy_request.address)
    try:
        from ..cluster.deployment import deploy_replicas
        from ..cluster.driver import Driver
    except ModuleNotFoundError:
        return channel.send(StartupFailure(RAY_MISSING_MESSAGE))
    try:
        deploy_replicas(deploy_request, channel.send)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has set a handler
        asyncio.run(Driver(channel, deploy_request).run())
    except StartupError as error:
        channel.send(StartupFailure(str(error)))


if __name__ == "__main__":
    main()
