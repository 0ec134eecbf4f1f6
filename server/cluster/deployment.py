"""Joins or starts a Ray cluster and deploys the replicas, which Ray Serve schedules, checks, restarts and scales."""

import logging
import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.schema import ApplicationStatusOverview

from ..backend.resources import count_usable_cores
from ..errors import StartupError
from ..ipc.cluster_messages import DeployRequest, LogMessage
from .compatibility import CODE_DIGEST
from .node import start_node
from .prefix_router import PrefixRouter
from .replica import Replica

DEPLOYMENT_NAME = "engine"
# Effectively unlimited. A replica limits its own concurrency; at Ray's limit it would reject its output stream's call.
MAX_ONGOING_REQUESTS = 100_000
REPLICA_ENVIRONMENT = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}  # saves two thread switches for each step


def deploy_replicas(request: DeployRequest, send_log: Callable[[LogMessage], None]) -> None:
    """Connect to Ray and deploy the application, without waiting for a replica. Sets the default thread count."""
    logging.getLogger("ray.serve").disabled = True  # the driver forwards the relevant status messages
    config, address = request.replica_config.engine_config, request.address
    if address is None:
        config.thread_count = config.thread_count or max(count_usable_cores() // request.max_replicas, 1)
        node = start_node(config.thread_count * request.max_replicas)
        address = node.gcs_address
        send_log(LogMessage(f"Started a local Ray cluster at {address}. Its logs are in {node.get_logs_dir_path()}."))
    else:
        send_log(LogMessage(f"Joining the Ray cluster at {address}."))
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.AuthenticationError) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[-1]  # the message may contain a traceback
        raise StartupError(f"Cannot join the Ray cluster at {address}: {cause}") from None

    required_gpus = request.gpus_per_replica * request.min_replicas
    if request.address is None and (available_gpus := ray.cluster_resources().get("GPU", 0)) < required_gpus:
        raise StartupError(f"The replicas need {required_gpus:g} GPUs, and this machine has {available_gpus:g}.")
    cpu_counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    config.thread_count = config.thread_count or compute_max_threads(cpu_counts, request.max_replicas)

    serve.start(proxy_location="Disabled")
    target = serve.RunTarget(build_application(request), name=get_application_name(request), route_prefix=None)
    if (previous_status := serve.status().applications.get(target.name)) and has_deployment_failed(previous_status):
        serve.delete(target.name)  # Ray does not retry a failed deployment whose settings are unchanged
    serve.run_many([target], wait_for_applications_running=False)
    if request.address:
        send_log(LogMessage(f"The replicas are the Serve application {target.name}, which outlives this API server."))


def compute_max_threads(cpu_counts: list[int], replica_count: int) -> int:
    """Return the largest thread count at which `replica_count` replicas fit on nodes with `cpu_counts` CPUs."""
    for thread_count in range(max(cpu_counts), 1, -1):
        if sum(cpu_count // thread_count for cpu_count in cpu_counts) >= replica_count:
            return thread_count
    return 1


def get_application_name(request: DeployRequest) -> str:
    """Name the application after its models, so that API servers with the same models share replicas."""
    return f"tokenweir-{compute_digest([request.replica_config.model, request.replica_config.embedding_model])}"


def build_application(request: DeployRequest) -> serve.Application:
    replica_config, engine_config = request.replica_config, request.replica_config.engine_config
    if not request.gpus_per_replica:
        replica_config = replace(replica_config, engine_config=replace(engine_config, gpu_layers=0))
    scaling_options: dict[str, Any] = {"num_replicas": request.max_replicas}
    if request.min_replicas < request.max_replicas:
        autoscaling_config = {
            "min_replicas": request.min_replicas,
            "max_replicas": request.max_replicas,
            "target_ongoing_requests": engine_config.max_sequences / 2 + 1,  # the output stream counts as one
        }
        scaling_options = {"autoscaling_config": autoscaling_config}
    deployment = serve.deployment(
        name=DEPLOYMENT_NAME,
        ray_actor_options={
            "num_cpus": engine_config.thread_count,
            "num_gpus": request.gpus_per_replica,
            "runtime_env": {"env_vars": REPLICA_ENVIRONMENT},
        },
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
        **scaling_options,
    )(Replica)
    # Without a version, each API server that starts would replace every replica. The version leaves out
    # `engines_per_host`, which only the API server that started a local cluster sets.
    versioned_config = replace(replica_config, engine_config=replace(replica_config.engine_config, engines_per_host=1))
    deployment._version = compute_digest([CODE_DIGEST, versioned_config])
    return deployment.bind(CODE_DIGEST, msgspec.msgpack.encode(replica_config))


def get_deployment_status(request: DeployRequest) -> tuple[bool, str]:
    """Return whether Ray has stopped trying to start replicas, and its explanation for any failure or delay."""
    status = serve.status().applications.get(get_application_name(request))
    if status is None:
        return True, "The Serve application has been deleted."
    message = " ".join(deployment.message for deployment in status.deployments.values())
    startup_errors = re.findall(r"StartupError: (.*)", message)
    return has_deployment_failed(status), startup_errors[-1] if startup_errors else message


def has_deployment_failed(status: ApplicationStatusOverview) -> bool:
    has_running_replica = any(deployment.replica_states.get("RUNNING") for deployment in status.deployments.values())
    return status.status == "DEPLOY_FAILED" and not has_running_replica


def compute_digest(value: object) -> str:
    return sha256(msgspec.msgpack.encode(value)).hexdigest()[:12]
