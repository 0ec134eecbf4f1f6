"""Converts records in this process, with each model's tokenizer loaded once."""

import json
from functools import cache
from pathlib import Path

from server.ipc.tokenizer_messages import TokenizerConfig, TransformBatchRequest
from server.models.resolver import resolve_model
from server.workers.tokenizer_worker import TokenizerWorker
from tests.samples.examples import SMOLLM

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


@cache
def get_worker(model=SMOLLM):
    return TokenizerWorker(TokenizerConfig(resolve_model(str(model), with_weights=False)))


def transform_records(kind, records, model=SMOLLM, **options):
    tokenizer_worker = model if isinstance(model, TokenizerWorker) else get_worker(model)
    return tokenizer_worker.handle_request(
        TransformBatchRequest(kind, [json.dumps(record).encode() for record in records], **options)
    )


def convert_to_samples(kind, *records, **options):
    result = transform_records(kind, records, **options)
    assert not result.record_errors
    return [json.loads(row.json) for row in result.rows]


def convert_to_sample(kind, record, **options):
    (only,) = convert_to_samples(kind, record, **options)
    return only


def get_record_error(kind, record, **options):
    result = transform_records(kind, [record], **options)
    assert not result.rows
    return result.record_errors[0][1]


def decode_ids(ids, model=SMOLLM):
    return get_worker(model).tokenizer.decode([id for id in ids if id != -100], skip_special_tokens=False)
