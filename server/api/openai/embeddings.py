"""POST /v1/embeddings."""

import base64
from array import array
from typing import Annotated, Any, ClassVar, Literal

import orjson
from msgspec import Meta, Struct

from ...errors import build_field_error
from ...http.handler_types import Request, Response
from ...serving.embedding import compute_embeddings, get_embedding_name
from ...serving.params import EmbeddingParams
from ...serving.served_model import ServedModel
from ..fields import Texts, matches_model_name, split_texts
from ..generation_handler import get_request_origin
from ..unsupported_fields import EMBEDDING_FIELDS, NeutralValues


class EmbeddingRequest(Struct):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = EMBEDDING_FIELDS

    input: Texts
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None

    def to_params(self, model: ServedModel) -> EmbeddingParams:
        inputs, served_name = split_texts(self.input, "input"), get_embedding_name(model)
        has_token_ids = any(isinstance(item, list) for item in inputs)
        if has_token_ids and self.model and not matches_model_name(self.model, served_name):
            problem = (
                f"has token ids for {self.model[:60]}, which mean other text to {served_name}. Send text: in "
                f"LangChain, set check_embedding_ctx_length=False. For this model's own ids, set `model` to its name"
            )
            raise build_field_error("input", problem)
        return EmbeddingParams(inputs, self.dimensions, bool(self.truncate))


async def handle_embeddings(model: ServedModel, request: Request, body: EmbeddingRequest) -> Response:
    params = body.to_params(model)
    entries: list[orjson.Fragment | None] = [None] * len(params.inputs)

    def encode_entry(index: int, vector: "array[float]") -> None:
        embedding = base64.b64encode(vector).decode() if body.encoding_format == "base64" else vector.tolist()
        entries[index] = orjson.Fragment(orjson.dumps({"object": "embedding", "index": index, "embedding": embedding}))

    usage = await compute_embeddings(model, get_request_origin(request), params, encode_entry)
    usage_fields = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}
    fields: dict[str, Any] = {"object": "list", "data": entries, "model": model.embedding_name, "usage": usage_fields}
    if usage.truncated_tokens:
        fields["truncated"] = {"tokens": usage.truncated_tokens}
    return Response(orjson.dumps(fields))
