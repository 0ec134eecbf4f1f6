"""The API server's process: connects the HTTP server to the model registry, and serves until a signal."""

import asyncio
import dataclasses
import logging
import os
import secrets
import signal
from contextlib import aclosing
from functools import partial
from pathlib import Path

from .api.openai.error_format import format_openai_error
from .api.routes import build_routes
from .cluster.cluster_client import make_local_path_absolute
from .errors import StartupError
from .http.access import AccessControl, is_loopback
from .http.limits import Limits
from .http.listeners import create_listeners, create_tls_context
from .http.server import HttpServer
from .http.static import PAGE_HEADERS, StaticFiles
from .model_factory import create_served_model
from .serving.model_registry import ModelRegistry
from .serving.served_model import ServedModel, ServerState
from .settings import Settings
from .settings_files import read_api_keys, read_chat_template

log = logging.getLogger("tokenweir")
PACKAGE_DIRECTORY = Path(__file__).parent
# Inside the package when installed, and beside it in a checkout.
WEB_DIRECTORY = PACKAGE_DIRECTORY / "web" if (PACKAGE_DIRECTORY / "web").is_dir() else PACKAGE_DIRECTORY.parent / "web"


async def serve_until_signal(settings: Settings) -> None:
    """Listen before loading, so that a port in use fails at once and /health can say that the model is loading."""
    server = ServerState(anchor_model_paths(settings))
    stop_signal = install_signal_handlers()
    registry = ModelRegistry(server, partial(create_served_model, server, read_chat_template(settings)))
    http_server = start_http_server(registry)
    async with aclosing(registry):
        on_load = partial(log_loaded_model, url=http_server.url)
        load_task = asyncio.create_task(registry.keep_loaded(on_load, http_server.cancel_handlers))
        await asyncio.wait([load_task, stop_signal], return_when=asyncio.FIRST_COMPLETED)
        if load_task.done():
            load_task.result()
        load_task.cancel()
        log.info("Stopping. Accepted requests have %g s to finish; signal again to stop at once.", settings.grace)
        server.draining = True
        await http_server.drain(settings.grace)
        await asyncio.wait([load_task])  # a load that was cancelled ends its own processes


def anchor_model_paths(settings: Settings) -> Settings:
    """Make local paths absolute. After its deletion, a reload would take a path such as models/x.gguf for a hub id."""
    embedding_model = settings.embedding_model and make_local_path_absolute(settings.embedding_model)
    return dataclasses.replace(settings, path=make_local_path_absolute(settings.path), embedding_model=embedding_model)


def install_signal_handlers() -> asyncio.Future[None]:
    """Return a future that the first SIGINT or SIGTERM completes. The second exits at once."""
    loop = asyncio.get_running_loop()
    stop_signal = loop.create_future()

    def handle_signal(number: int) -> None:
        if stop_signal.done():
            os._exit(128 + number)  # the child processes die with their parent
        stop_signal.set_result(None)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle_signal, number)
    return stop_signal


def start_http_server(registry: ModelRegistry) -> HttpServer:
    settings = registry.server.settings
    if settings.tls_key and not settings.tls_cert:
        raise StartupError("--tls-key needs --tls-cert.")
    tls_context = create_tls_context(settings.tls_cert, settings.tls_key) if settings.tls_cert else None
    static_files = StaticFiles(settings.web or WEB_DIRECTORY, {} if settings.web else PAGE_HEADERS)
    keys = read_api_keys(settings)
    listeners = create_listeners(settings.host, settings.port)
    loopback_only = all(map(is_loopback, listeners))
    is_exposed = not loopback_only or settings.allow_host  # another Host name means that a proxy or a tunnel leads here
    if is_exposed and not (keys or settings.no_auth):
        keys = [secrets.token_urlsafe(24)]
        # Not through the log, which holds no keys.
        print(f"Other machines can reach this server, so requests need this API key: {keys[0]}", flush=True)
    access = AccessControl(
        loopback_only, keys, settings.allow_origin or (), settings.allow_host or (), settings.no_auth
    )
    limits = Limits(max_body=settings.max_body, max_connections=settings.max_connections)
    http_server = HttpServer(build_routes(registry), format_openai_error, access, static_files, limits, tls_context)
    http_server.start(*listeners)
    log.info("Listening on %s while the model loads.", http_server.url)
    return http_server


def log_loaded_model(model: ServedModel, url: str) -> None:
    settings, info = model.server.settings, model.engine.info
    if settings.gpu_layers and not info.gpu_layers:
        log.warning("--gpu-layers has no effect: this build of llama-cpp-python finds no GPU, so the CPU runs it all.")
    log.info(
        f"Serving {model.name} at {url} with context {info.context_length}, KV tokens {info.kv_cache_tokens}, "
        f"batch {settings.batch}, queue {settings.queue}, threads {info.thread_count}, "
        f"kernels {info.kernels} ({info.kernels_note})"
    )
