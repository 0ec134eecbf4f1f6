"""Runs one request's embedding inputs. Each is an engine request, and the engine batches those that run together."""

import math
from array import array
from collections.abc import Callable
from functools import partial

from ..errors import InvalidRequestError, build_field_error
from ..ipc.engine_messages import EngineEmbedRequest, EngineOutput
from ..ipc.tokenizer_messages import EmbeddingInputsRequest
from .engine_client import engine_request_ids
from .events import Usage
from .params import EmbeddingParams, RequestOrigin
from .request_context import accept_request
from .served_model import ServedModel


def get_embedding_name(model: ServedModel) -> str:
    if not model.embedding_name:
        message = "No model here makes embeddings. Start the server with --embedding-model and a model that does."
        raise InvalidRequestError(message, "model", "model_not_supported")
    return model.embedding_name


async def compute_embeddings(
    model: ServedModel, origin: RequestOrigin, params: EmbeddingParams, on_vector: Callable[[int, "array[float]"], None]
) -> Usage:
    """Call `on_vector` with each input's index and unit vector as it is computed.

    The caller encodes it there, so that a large batch never blocks the event loop.
    """
    info = model.engine.info
    if (params.dimensions or 0) > info.embedding_dimensions:
        problem = f"is {params.dimensions}, but the model's vectors have {info.embedding_dimensions}"
        raise build_field_error("dimensions", problem)
    async with accept_request(model, origin, len(params.inputs)) as context:

        def handle_output(index: int, request_id: int, output: EngineOutput) -> None:
            if output.finish_reason:
                on_vector(index, truncate_vector(array("f", output.embedding), params.dimensions))
                context.finish_engine_request(request_id)

        tokenizer_request = EmbeddingInputsRequest(params.inputs, info.max_embedding_tokens, params.truncate)
        tokenized = await model.tokenizer_pool.tokenize_embedding_inputs(tokenizer_request, origin.client_id)
        requests = [EngineEmbedRequest(next(engine_request_ids), tokens) for tokens in tokenized.inputs]
        context.usage.prompt_tokens = sum(map(len, tokenized.inputs))
        context.usage.truncated_tokens = tokenized.truncated_tokens
        context.enqueue(
            [(request, partial(handle_output, index, request.id)) for index, request in enumerate(requests)]
        )
        await context.wait_until_finished()
    return context.usage


def truncate_vector(vector: "array[float]", dimensions: int | None) -> "array[float]":
    """Keep the first `dimensions` values, normalized again."""
    if not dimensions:
        return vector
    norm = math.hypot(*vector[:dimensions]) or 1.0
    return array("f", [value / norm for value in vector[:dimensions]])
