"""The routes that describe the server: /health, /info and /metrics."""

from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ... import __version__
from ...http.handler_types import Request, Response
from ...ipc.engine_messages import EngineStats
from ...serving.diffusion_params import get_diffusion_defaults
from ...serving.metrics import SampledMetrics
from ...serving.model_registry import ModelRegistry
from ...serving.served_model import ServedModel
from ..openai.error_format import format_error_fields
from .generate import DEFAULT_MAX_TOKENS

HEALTHY_RESPONSE = Response(b'{"status":"ok"}')


def handle_health(registry: ModelRegistry, request: Request) -> Response:
    if (status := registry.status) == "ok":
        return HEALTHY_RESPONSE
    fields = {"status": status} | format_error_fields(registry.build_unavailable_error())
    return Response(orjson.dumps(fields), status=503, headers={"Retry-After": "1"})


def handle_info(registry: ModelRegistry, request: Request) -> Response:
    settings, model = registry.server.settings, registry.default_model
    limits = dict.fromkeys(["context_length", "kv_tokens", "max_canvas"]) | {
        name: getattr(settings, name) for name in ("batch", "queue", "queue_per_client", "request_timeout", "max_body")
    }
    fields: dict[str, Any] = {
        "version": __version__,
        "status": registry.status,
        **dict.fromkeys(["model", "embedding_model", "defaults", "kernel"]),
        "limits": limits,
        "load": format_load(registry),
    }
    if model:
        info = model.engine.info
        fields |= format_model_fields(model)
        limits["context_length"], limits["kv_tokens"] = info.context_length, info.kv_cache_tokens
        limits["max_canvas"] = settings.diffusion_max_canvas if info.is_diffusion else None
        limits["batch"] = model.queue.concurrency_limit
    return Response(orjson.dumps(fields))


def format_model_fields(model: ServedModel) -> dict[str, Any]:
    info, tokenizer_info = model.engine.info, model.tokenizer_pool.info
    causal_defaults = model.sampling_defaults | {"max_tokens": DEFAULT_MAX_TOKENS}
    return {
        "model": {
            "name": model.name,
            "chat_template": tokenizer_info.has_chat_template,
            "thinking": tokenizer_info.reasoning_start_marker is not None,
            "diffusion": info.is_diffusion,
            "modalities": info.modalities,
        },
        "embedding_model": model.embedding_name
        and {
            "name": model.embedding_name,
            "dimensions": info.embedding_dimensions,
            "max_tokens": info.max_embedding_tokens,
        },
        "defaults": get_diffusion_defaults(model) if info.is_diffusion else causal_defaults,
        "kernel": {
            "name": info.kernels,
            "note": info.kernels_note,
            "batch_invariant": info.batch_invariant,
            "threads": info.thread_count,
            "gpu_layers": info.gpu_layers,
        },
    }


def format_load(registry: ModelRegistry) -> dict[str, int]:
    server, model = registry.server, registry.default_model
    stats = model.engine.stats if model else EngineStats()
    return {
        "running": model.queue.running_count if model else 0,
        "waiting": model.queue.waiting_count if model else 0,
        "kv_used": stats.kv_used,
        "kv_cached": stats.kv_cached,
        "media_bytes": server.media_bytes,
        "generated_tokens": server.metrics.generated_tokens,
        "refused": server.metrics.rejected_requests,
        "restarts": model.engine.restart_count if model else 0,
        "replicas": model.engine.replica_count if model else 0,
    }


def handle_metrics(registry: ModelRegistry, request: Request) -> Response:
    metrics, model, load = registry.server.metrics, registry.default_model, format_load(registry)
    stats = model.engine.stats if model else EngineStats()
    values = {
        "up": ("1 while /health is 200", registry.status == "ok"),
        "running": ("Sequences that are running", load["running"]),
        "waiting": ("Queue capacity in use", load["waiting"]),
        "refused_total": ("Requests rejected with 503 or 429", load["refused"]),
        "kv_capacity_tokens": ("The size of the KV cache", model.engine.info.kv_cache_tokens if model else 0),
        "kv_used_tokens": ("KV cells that running sequences hold", stats.kv_used),
        "kv_cached_tokens": ("KV cells kept only for reuse", stats.kv_cached),
        "prompt_tokens_total": ("Prompt tokens, cached ones included", metrics.prompt_tokens),
        "cached_tokens_total": ("Prompt tokens found in the prefix cache", metrics.cached_tokens),
        "generated_tokens_total": ("Tokens generated", metrics.generated_tokens),
        "drafted_tokens_total": ("Draft tokens proposed", stats.draft_token_count),
        "accepted_draft_tokens_total": ("Draft tokens accepted", stats.accepted_draft_count),
        "engine_restarts_total": ("Engine processes lost", load["restarts"]),
        "text_worker_restarts_total": ("Tokenizer workers lost", model.tokenizer_pool.restart_count if model else 0),
    }
    return Response(metrics.render(SampledMetrics(values)), CONTENT_TYPE_PLAIN_0_0_4)
