"""The tokenizer worker's handler of TransformBatchRequest: each record's samples as JSON, or its error."""

from collections.abc import Iterator

import msgspec

from ..errors import InvalidRequestError, RequestError
from ..ipc.engine_messages import PromptMedia
from ..ipc.tokenizer_messages import SampleRow, ScoringInput, TransformResult
from ..models.hf_config import CorruptFileError
from ..tokenization.prompts import validate_token_ids
from .record_fields import read_record
from .sample_context import IGNORE_INDEX, MEDIA_KEY, Sample, SampleContext
from .sample_types import SampleType, find_sample_type, require_labels

MODEL_ERROR_CODES = ("no_chat_template", "model_not_supported")  # errors of the model, which fail the whole batch


def convert_records(context: SampleContext) -> TransformResult:
    request = context.options
    sample_type = find_sample_type(request.sample_type, request.types_file)
    if request.max_score_tokens is not None and request.sample_type == "classification":
        raise InvalidRequestError(
            "Classification samples cannot be scored: their label is a class, not a token.", "score"
        )
    result, response_bytes = TransformResult([], []), 0
    for index, line in enumerate(request.records, request.first_record_index):
        try:
            rows = list(_convert_record(sample_type, context, line, index))
        except (MemoryError, CorruptFileError):
            raise
        except Exception as error:  # a user-defined type may raise anything
            if isinstance(error, RequestError) and error.code in MODEL_ERROR_CODES:
                raise
            result.record_errors.append((index, _describe_error(error)))
            continue
        result.rows += rows
        response_bytes += sum(map(_measure_row_bytes, rows))
        if request.max_response_bytes and response_bytes > request.max_response_bytes:
            limit_mib = request.max_response_bytes >> 20
            message = f"The samples exceed the limit of {limit_mib} MiB at records[{index}]. Send fewer records."
            raise InvalidRequestError(message, "records")
    return result


def _convert_record(sample_type: SampleType, context: SampleContext, line: bytes, index: int) -> Iterator[SampleRow]:
    for fields in sample_type(read_record(line), context):
        ids, labels = fields["input_ids"], fields["labels"]
        if len(ids) != len(labels):
            raise ValueError(f"The sample has {len(ids)} input_ids but {len(labels)} labels.")
        require_labels(fields, "The sample")
        original_ids, media = fields.pop(MEDIA_KEY, (ids, []))
        sample = {"record": index, "truncated": False, "input_ids": ids, "attention_mask": [1] * len(ids), **fields}
        is_scored = context.options.max_score_tokens is not None
        scoring = list(_iter_scoring_inputs(sample, original_ids, media, context)) if is_scored else []
        yield SampleRow(msgspec.json.encode(sample), sample["truncated"], scoring)


def _iter_scoring_inputs(
    sample: Sample, ids: list[int], media: list[PromptMedia], context: SampleContext
) -> Iterator[ScoringInput]:
    """Yield the sequences to score: the whole sample, or each side of a preference pair."""
    labels, max_tokens = sample["labels"], context.options.max_score_tokens or 0
    boundary = sample.get("chosen_length")
    side_slices = {"chosen": slice(boundary), "rejected": slice(boundary, None)} if boundary else {"": slice(None)}
    for side, side_slice in side_slices.items():
        # The first token has no log-probability, and tokens after the last label do not affect the score.
        positions = [
            position for position, label in enumerate(labels[side_slice]) if position and label != IGNORE_INDEX
        ]
        tokens = ids[side_slice][: max(positions, default=0) + 1]
        if len(tokens) > max_tokens:
            raise ValueError(
                f"Scoring needs {len(tokens)} tokens, but the context holds {max_tokens}. Lower max_seq_len."
            )
        media_in_range = [item for item in media if item.spans[0][0] < len(tokens)]
        yield ScoringInput(side, validate_token_ids(context.tokenizer, tokens, "input_ids"), positions, media_in_range)


def _measure_row_bytes(row: SampleRow) -> int:
    return len(row.json) + sum(len(item.media.data) for scoring in row.scoring_inputs for item in scoring.media)


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"The text contains the unpaired surrogate {error.object[error.start]!a}."
    if isinstance(error, RecursionError):
        return "The record is nested too deeply."
    cause = str(error) if isinstance(error, RequestError | ValueError) else f"{type(error).__name__}: {error}"
    return cause.encode(errors="backslashreplace").decode()
