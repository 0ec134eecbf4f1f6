"""POST /transform: dataset records as training samples. Each sequence that is scored is an engine request."""

from functools import partial
from typing import Annotated, Any

import orjson
from msgspec import Meta, Struct

from ...errors import InvalidRequestError, build_field_error
from ...http.handler_types import Request, Response
from ...ipc.engine_messages import EngineOutput
from ...ipc.tokenizer_messages import MAX_SEQ_LEN, TransformBatchRequest
from ...samples.scores import SampleScorer, SequenceScore, get_max_score_tokens
from ...serving.engine_client import engine_request_ids
from ...serving.request_context import RequestContext, accept_request
from ...serving.served_model import ServedModel
from ..fields import MAX_SEQUENCES, Text
from ..generation_handler import get_request_origin

MAX_RECORDS = 16_384
MAX_RESPONSE_BYTES = 64 << 20


class TransformRequest(Struct, forbid_unknown_fields=True):
    type: Text
    records: Annotated[list[Any], Meta(max_length=MAX_RECORDS)]
    max_seq_len: Annotated[int, Meta(ge=1, le=MAX_SEQ_LEN)] | None = None
    text_keys: Text | Annotated[list[Text], Meta(min_length=1, max_length=64)] | None = None
    label_key: Text | None = None
    zero_placeholders: bool | None = None
    score: bool | None = None
    skip_bad: bool | None = None


async def handle_transform(model: ServedModel, request: Request, body: TransformRequest) -> Response:
    batch_request = build_batch_request(model, body)
    async with accept_request(model, get_request_origin(request)) as context:
        result = await model.tokenizer_pool.transform_records(batch_request, request.client_id)
        if result.record_errors and not body.skip_bad:
            index, cause = result.record_errors[0]
            raise InvalidRequestError(f"records[{index}]: {cause}", f"records[{index}]", "invalid_record")
        samples = [row.json for row in result.rows]
        if body.score:
            scorer = SampleScorer(result.rows, engine_request_ids.__next__, request.key_digest)
            await score_sequences(context, scorer.sequence_scores)
            samples = scorer.encode_rows()
    fields: dict[str, Any] = {"samples": orjson.Fragment(b"[%b]" % b",".join(samples))}
    if body.skip_bad:
        fields["skipped"] = [{"record": index, "error": cause} for index, cause in result.record_errors]
    return Response(orjson.dumps(fields))


def build_batch_request(model: ServedModel, body: TransformRequest) -> TransformBatchRequest:
    try:
        records = list(map(orjson.dumps, body.records))
    except orjson.JSONEncodeError:
        raise build_field_error("records", "is nested too deeply") from None
    provided = {name: value for name in ("max_seq_len", "label_key") if (value := getattr(body, name))}
    return TransformBatchRequest(
        body.type,
        records,
        text_keys=[body.text_keys] if isinstance(body.text_keys, str) else body.text_keys or [],
        zero_placeholders=bool(body.zero_placeholders),
        max_score_tokens=get_max_score_tokens(model.engine.info, body.type) if body.score else None,
        types_file=str(model.server.settings.sample_types or ""),
        max_response_bytes=MAX_RESPONSE_BYTES,
        **provided,
    )


async def score_sequences(context: RequestContext, scores: list[SequenceScore]) -> None:
    def handle_output(score: SequenceScore, output: EngineOutput) -> None:
        if output.finish_reason:
            score.apply_output(output)
            context.finish_engine_request(score.request.id)

    if len(scores) > MAX_SEQUENCES:
        raise build_field_error("records", f"gives {len(scores)} sequences to score, and the limit is {MAX_SEQUENCES}")
    context.usage.prompt_tokens = sum(len(score.request.prompt_tokens) for score in scores)
    context.model.queue.set_task_count(context.queue_entry, len(scores))
    if scores:
        context.enqueue([(score.request, partial(handle_output, score)) for score in scores])
        await context.wait_until_finished()
