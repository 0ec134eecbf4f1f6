"""The log-probability of each sample's labelled tokens, shared by POST /transform and `tokenweir transform`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from ..errors import InvalidRequestError
from ..ipc.engine_messages import EngineGenerateRequest, EngineInfo, EngineOutput
from ..ipc.tokenizer_messages import SampleRow, ScoringInput


@dataclass
class SequenceScore:
    scoring: ScoringInput
    request: EngineGenerateRequest
    logprob: float = 0.0

    def apply_output(self, final_output: EngineOutput) -> None:
        """Sum the label positions' log-probabilities. prompt_logprobs[0] belongs to the second token."""
        self.logprob = math.fsum(
            final_output.prompt_logprobs[position - 1].value for position in self.scoring.label_positions
        )


def get_max_score_tokens(engine_info: EngineInfo, sample_type: str) -> int:
    """Return the maximum length of a scored sequence. Raise if the model cannot score `sample_type`."""
    if engine_info.is_diffusion or not engine_info.context_length:
        raise InvalidRequestError("score requires a causal language model.", "score", "model_not_supported")
    if sample_type == "multimodal" and "image" not in engine_info.modalities:
        message = (
            f"score with type='multimodal' requires image input, but the model supports only {engine_info.modalities}."
        )
        raise InvalidRequestError(message, "score", "model_not_supported")
    return engine_info.context_length


class SampleScorer:
    """The caller runs the request of each of `sequence_scores`, calls its apply_output, then calls encode_rows."""

    def __init__(self, rows: list[SampleRow], next_request_id: Callable[[], int], cache_salt: str = "") -> None:
        def create_score(scoring: ScoringInput) -> SequenceScore:
            request = EngineGenerateRequest(
                next_request_id(), scoring.tokens, 0, top_logprob_count=0, prompt_logprobs=True, cache_salt=cache_salt
            )
            request.media = scoring.media
            return SequenceScore(scoring, request)

        self._rows = [(row, list(map(create_score, row.scoring_inputs))) for row in rows]
        self.sequence_scores = [score for _, scores in self._rows for score in scores]

    def encode_rows(self) -> list[bytes]:
        return [_encode_scored_row(row, scores) for row, scores in self._rows]


def _encode_scored_row(row: SampleRow, scores: list[SequenceScore]) -> bytes:
    """Append the score fields to the row's JSON object, without parsing it again."""
    fields = _compute_score_fields("", scores)
    for score in scores:
        if side := score.scoring.side:
            fields |= _compute_score_fields(f"{side}_", [score])
    return b"%b,%b" % (row.json[:-1], orjson.dumps(fields)[1:])


def _compute_score_fields(prefix: str, scores: list[SequenceScore]) -> dict[str, float | None]:
    logprob = sum(score.logprob for score in scores)
    token_count = sum(len(score.scoring.label_positions) for score in scores)
    perplexity = math.exp(min(-logprob / token_count, 700)) if token_count else None  # avoids overflow in exp()
    return {f"{prefix}logprob": logprob, f"{prefix}perplexity": perplexity, f"{prefix}scored_tokens": token_count}
