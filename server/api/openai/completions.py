"""POST /v1/completions: raw prompts, singly or in a batch, optionally echoed with their log-probabilities."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ...errors import build_conflict_error, build_field_error, build_unsupported_error
from ...http.handler_types import Request, Response
from ...serving.choice_decoder import get_token_bytes
from ...serving.events import ChoiceDelta, ChoiceFinish, Completion, ScoredToken, join_deltas
from ...serving.generation import Generation
from ...serving.params import GenerationParams, InfillPrompt
from ...serving.served_model import ServedModel
from ..fields import MAX_SEQUENCES, Texts, split_texts
from ..generation_handler import serve_generation
from ..logprobs import LogprobColumnFormatter
from .envelope import EnvelopeEncoder
from .openai_fields import OpenAIFields

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_CACHED_PREFIXES = 4  # the choices of one prompt are encoded close together


class CompletionRequest(OpenAIFields, kw_only=True):
    prompt: Texts
    echo: bool | None = None
    best_of: int | None = None  # declared so that it is rejected, not ignored
    suffix: str | None = None

    def to_params(self, model: ServedModel) -> GenerationParams:
        prompts, n = split_texts(self.prompt, "prompt"), self.n or 1
        self.reject_foreign_token_ids(model.name, has_prompt_ids=any(isinstance(prompt, list) for prompt in prompts))
        if len(prompts) * n > MAX_SEQUENCES:
            problem = f"times {len(prompts)} prompts makes {len(prompts) * n} choices; the limit is {MAX_SEQUENCES}"
            raise build_field_error("n", problem)
        if (self.best_of or 1) > n:
            raise build_unsupported_error("best_of")
        self.reject_template_fields("here, where prompts are raw")
        return self.build_params(
            self.build_infill_prompts(prompts, self.suffix) if self.suffix else prompts,
            choices_per_prompt=n,
            default_max_tokens=DEFAULT_MAX_TOKENS,
            echo=bool(self.echo),
        )

    def build_infill_prompts(self, prompts: list[str | list[int]], suffix: str) -> list[InfillPrompt]:
        if self.echo:
            raise build_conflict_error("suffix", "echo")
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise build_field_error("suffix", "needs `prompt` to be text, not token ids")
        return [InfillPrompt(str(prompt), suffix) for prompt in prompts]


async def handle_completions(model: ServedModel, request: Request, body: CompletionRequest) -> Response | None:
    create_encoder = partial(CompletionEncoder, includes_usage=body.includes_usage)
    return await serve_generation(model, request, body.to_params(model), create_encoder)


class ChoicePrefix(NamedTuple):
    """What precedes the output in each choice of one prompt. Without `echo`, the first two are empty."""

    text: str
    logprobs: dict[str, list[Any]]
    formatter: LogprobColumnFormatter  # positioned at the end of the prompt


class CompletionEncoder(EnvelopeEncoder):
    def __init__(self, generation: Generation, includes_usage: bool) -> None:
        super().__init__(generation, "cmpl", "text_completion", includes_usage)
        self._prefixes: dict[int, ChoicePrefix] = {}  # by prompt index, oldest first
        self._formatters: dict[int, LogprobColumnFormatter] = {}  # by choice index, from the choice's first part

    def format_delta(self, event: ChoiceDelta) -> dict[str, Any]:
        return self._format_part(event.choice_index, join_deltas(event.deltas, "content"), event.scored_tokens)

    def format_finish(self, event: ChoiceFinish) -> dict[str, Any]:
        return self._format_part(event.choice_index, "", (), event)

    def format_completion(self, completion: Completion) -> dict[str, Any]:
        text, finish = join_deltas(completion.deltas, "content"), completion.finish
        return self._format_part(finish.choice_index, text, completion.scored_tokens, finish)

    def _format_part(
        self, index: int, text: str, scored_tokens: Sequence[ScoredToken], finish: ChoiceFinish | None = None
    ) -> dict[str, Any]:
        """With `echo`, a choice's first part starts with the prompt."""
        params, prefix_logprobs, logprobs = self.generation.params, {}, None
        has_logprobs = params.top_logprob_count is not None
        if index not in self._formatters and (params.echo or has_logprobs):
            prefix = self._get_prefix(index // params.choices_per_prompt)
            text, prefix_logprobs, self._formatters[index] = (
                prefix.text + text,
                prefix.logprobs,
                prefix.formatter.copy(),
            )
        if params.echo and finish and finish.end_token:
            # Evaluation tools ask for one token and drop the last entry, whatever it is.
            scored_tokens = [*scored_tokens, finish.end_token]
        if has_logprobs:
            columns = self._formatters[index].format_columns(scored_tokens)
            logprobs = {name: prefix_logprobs.get(name, []) + values for name, values in columns.items()}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish.reason if finish else None}

    def _get_prefix(self, prompt_index: int) -> ChoicePrefix:
        if prompt_index not in self._prefixes:
            if len(self._prefixes) == MAX_CACHED_PREFIXES:
                del self._prefixes[next(iter(self._prefixes))]
            self._prefixes[prompt_index] = build_prefix(self.generation, prompt_index)
        return self._prefixes[prompt_index]


def build_prefix(generation: Generation, prompt_index: int) -> ChoicePrefix:
    info = generation.context.model.tokenizer_pool.info
    provided, prompt = generation.params.prompts[prompt_index], generation.prompts[prompt_index]
    decoded = b"".join(get_token_bytes(info, token) for token in prompt.tokens).decode(errors="replace")
    text = provided if isinstance(provided, str) and not prompt.truncated_tokens else decoded
    if not generation.params.echo:
        return ChoicePrefix("", {}, LogprobColumnFormatter(info, len(text)))
    # The tokens may start with a BOS or a space that the provided text lacks.
    formatter = LogprobColumnFormatter(info, len(text) - len(decoded))
    if (prompt_logprobs := generation.prompt_logprobs.get(prompt_index)) is None:
        return ChoicePrefix(text, {}, formatter)
    scored_tokens = list(zip(prompt.tokens, [None, *prompt_logprobs], strict=True))
    return ChoicePrefix(text, formatter.format_columns(scored_tokens), formatter)
