"""Samples tokens from rows of logits: logit bias and penalties, then temperature, top-k, top-p and min-p."""

import struct
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ..ipc.engine_messages import EngineGenerateRequest, SamplingParams, TokenLogprob
from . import sampling_ops as ops
from .sampling_ops import FloatArray as FloatArray
from .sampling_ops import Int32Array

MIN_TEMPERATURE = 1e-4  # lower temperatures are greedy
MIN_LOGPROB = -9999.0  # replaces a logprob of -inf, which JSON cannot represent
# The two parts of an ops.REQUEST record: constant for a sequence, and set at each step.
PARAMS_FIELDS, STEP_FIELDS = struct.Struct("6d5q"), struct.Struct("9q")


@lru_cache(2)
def get_workspace(vocabulary_size: int) -> FloatArray:
    """Return the scratch memory that all sequences share. Only the engine's main thread samples."""
    return np.zeros((ops.WORKSPACE_ROW_COUNT, vocabulary_size), np.float32)


@lru_cache(8)
def _intern_bytes(data: bytes) -> bytes:
    return data


def unpack_logit_bias(packed: bytes) -> tuple[Int32Array, FloatArray]:
    """Return views of the token ids and the values in the result of `pack_logit_bias`."""
    count = len(packed) // 8
    return np.frombuffer(packed, np.int32, count), np.frombuffer(packed, np.float32)[count:]


def share_logit_bias(request: EngineGenerateRequest) -> list[int]:
    """Make `request` share one copy of its logit_bias with other choices. Returns its min and max id, if any."""
    if not request.sampling_params.logit_bias:
        return []
    request.sampling_params = replace(
        request.sampling_params, logit_bias=_intern_bytes(request.sampling_params.logit_bias)
    )
    ids, _ = unpack_logit_bias(request.sampling_params.logit_bias)
    return [int(ids.min()), int(ids.max())]


@lru_cache(8)
def _pack_banned_tokens(banned_tokens: frozenset[int], end_tokens: frozenset[int]) -> bytes:
    return array("i", [*banned_tokens, *end_tokens]).tobytes()


def compute_logprob(logits: FloatArray, token: int, top_logprobs: int) -> TokenLogprob:
    """Return the log-softmax of `logits` at `token` and at the `top_logprobs` most probable tokens."""
    ids = ops.select_top_k(logits, max(top_logprobs, 1)).tolist()
    if not ids:
        return TokenLogprob(MIN_LOGPROB, [])
    shift = ops.compute_log_sum_exp(logits, logits[ids[0]], get_workspace(len(logits)))
    values = np.fmax(logits[[token, *ids[:top_logprobs]]] - shift, MIN_LOGPROB).tolist()
    return TokenLogprob(values[0], list(zip(ids, values[1:], strict=False)))


class Sampler:
    """One sequence's sampling parameters. A result depends only on them, the logits and the sequence's tokens."""

    def __init__(
        self,
        params: SamplingParams,
        banned_tokens: frozenset[int],
        prompt_length: int,
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        """`banned_tokens` are never sampled, and `end_tokens` only from a request's `min_tokens` on."""
        self.is_greedy = params.temperature < MIN_TEMPERATURE or params.top_k == 1
        self._prompt_length, self._bias = prompt_length, params.logit_bias
        self._banned = _pack_banned_tokens(banned_tokens, end_tokens)
        self._params_fields = PARAMS_FIELDS.pack(
            *(params.temperature, params.top_p, params.min_p, params.repeat_penalty),
            *(params.frequency_penalty, params.frequency_penalty + params.presence_penalty),
            *(1 if self.is_greedy else min(params.top_k, 2**31), params.signed_seed),
            *(len(self._bias) // 8, len(banned_tokens), len(end_tokens)),
        )
        self._counts_tokens = bool(params.presence_penalty or params.frequency_penalty)
        self._has_penalty = self._counts_tokens or params.repeat_penalty != 1
        self._history, self._history_start = array("i"), max(0, prompt_length - ops.REPEAT_WINDOW)

    def sample(self, logits: FloatArray, tokens: list[int], bitmask: bytes = b"", min_tokens: int = 0) -> int:
        """Sample a single row: the token after `tokens`, or -1 if none is possible."""
        return sample_rows(logits[None], [SampleRequest(self, 0, tokens, (), bitmask, min_tokens)])[0]

    def pack_request(self, request: "SampleRequest", data: "array[int]", shared_starts: dict[bytes, int]) -> bytes:
        """Append the request's arrays to `data`, except those in `shared_starts`, and return its ops.REQUEST record."""
        _, row, tokens, draft, bitmask, min_tokens = request
        for shared in (self._bias, self._banned):
            if shared not in shared_starts:
                shared_starts[shared] = len(data)
                data.frombytes(shared)
        history_start = len(data)
        if self._has_penalty:
            self._history.fromlist(tokens[self._history_start + len(self._history) :])
            data += self._history if self._counts_tokens else self._history[-ops.REPEAT_WINDOW :]
        history_count = len(data) - history_start
        data.extend(draft)
        data.frombytes(bitmask)
        return self._params_fields + STEP_FIELDS.pack(
            *(row, len(tokens) - self._prompt_length, min_tokens, len(draft), history_count, len(bitmask) // 4),
            *(shared_starts[self._bias], shared_starts[self._banned], history_start),
        )


class SampleRequest(NamedTuple):
    """The rows of one sequence: `row` predicts the token after `tokens`, and one more row follows each of `draft`."""

    sampler: Sampler
    row: int
    tokens: list[int]  # the prompt and the output; they only grow from one request to the next
    draft: Sequence[int] = ()
    bitmask: bytes = b""  # a bit for each token that is allowed; empty allows all
    min_tokens: int = 0


def sample_rows(logits: FloatArray, requests: list[SampleRequest]) -> list[int]:
    """Sample all `requests` in one compiled call, and return a token for each row of `logits`.

    The token is -1 where none is possible, in a row after a rejected draft token, and in a row that was not requested.
    """
    data, tokens = array("i"), array("i", [-1]) * len(logits)
    shared_starts: dict[bytes, int] = {}
    if records := b"".join([request.sampler.pack_request(request, data, shared_starts) for request in requests]):
        table, workspace = np.frombuffer(records, ops.REQUEST), get_workspace(logits.shape[1])
        ops.sample_batch(logits, table, np.frombuffer(data, np.int32), workspace, np.frombuffer(tokens, np.int32))
    return tokens.tolist()


def warm_up() -> None:
    """Load or compile the sampler now, so that no stream waits for it."""
    logits = np.zeros(32, np.float32)
    compute_logprob(logits, Sampler(SamplingParams(), frozenset(), 0).sample(logits, []), 1)
    ops.sample_token(logits, 1.0, 1, 1.0, 0.0, ops.generate_uniform(0, 0), get_workspace(len(logits)))
