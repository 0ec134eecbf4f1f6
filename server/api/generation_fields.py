"""The fields that /generate and OpenAI's completion routes share, and their conversion to GenerationParams."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ..errors import build_conflict_error, build_field_error
from ..ipc.engine_messages import MAX_DENOISING_STEPS
from ..serving.diffusion_params import DENOISING_SETTINGS
from ..serving.params import UNLIMITED_TOKENS, Constraint, GenerationParams, Prompt
from .chat_fields import TemplateFields
from .constraints import (
    CONSTRAINT_KINDS,
    STRUCTURED_OUTPUT_KINDS,
    Choices,
    Schema,
    StructuredOutputs,
    read_constraints,
)
from .fields import (
    MAX_INT32,
    MIN_LOGIT_BIAS,
    LogitBias,
    MaxTokens,
    Nats,
    Penalty,
    Probability,
    RepeatPenalty,
    Seed,
    StopString,
    StopStrings,
    Temperature,
    TokenCount,
    TopK,
    TopLogprobCount,
    normalize_seed,
    normalize_stop_strings,
)
from .unsupported_fields import GENERATION_FIELDS, NeutralValues

ReasoningBudget = Annotated[int, Meta(ge=-1, le=MAX_INT32, description="-1: no limit")]


class GenerationFields(TemplateFields, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = GENERATION_FIELDS

    max_tokens: MaxTokens | None = None
    min_tokens: TokenCount | None = None
    stream: bool | None = None
    progress: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repeat_penalty: RepeatPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[int, LogitBias] | list[tuple[int, LogitBias | bool]] | None = None
    seed: Seed | None = None
    stop: StopString | StopStrings | None = None
    ignore_eos: bool | None = None
    logprobs: bool | TopLogprobCount | None = None
    json_schema: dict[str, Any] | None = None
    truncate: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    grammar: Annotated[str, Meta(description="GBNF")] | None = None
    reasoning_budget_tokens: ReasoningBudget | None = None
    # The names that llama-server, vLLM and SGLang use:
    n_predict: MaxTokens | None = None
    repetition_penalty: RepeatPenalty | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None
    regex: str | None = None
    ebnf: str | None = None
    thinking_budget_tokens: ReasoningBudget | None = None
    thinking_token_budget: ReasoningBudget | None = None
    # For diffusion models only:
    max_denoising_steps: Annotated[int, Meta(ge=1, le=MAX_DENOISING_STEPS)] | None = None
    diffusion_block_length: Annotated[int, Meta(ge=0, le=1 << 16, description="0: the whole canvas")] | None = None
    diffusion_eb_t_max: Temperature | None = None
    diffusion_eb_t_min: Temperature | None = None
    diffusion_eb_entropy_bound: Nats | None = None
    diffusion_eb_confidence: Nats | None = None
    diffusion_visual: bool | None = None

    def build_params(self, prompts: Sequence[Prompt], **route_params: Any) -> GenerationParams:
        """Convert the shared fields to GenerationParams. `route_params` are those that only some routes set."""
        max_tokens, constraint = self.get_max_tokens(), self.find_constraint()
        if self.min_tokens and max_tokens is not None and 0 <= max_tokens < self.min_tokens:
            raise build_field_error("min_tokens", f"is {self.min_tokens}, which is above `max_tokens`, {max_tokens}")
        if self.min_tokens and constraint:  # the grammar decides where the output ends
            raise build_conflict_error("min_tokens", constraint.param)
        denoising_values = {name: getattr(self, name) for name in DENOISING_SETTINGS}
        return GenerationParams(
            prompts=prompts,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            reasoning_budget=min((budget for budget in self.list_reasoning_budgets() if budget >= 0), default=None),
            truncate=bool(self.truncate),
            cache_salt=self.cache_salt or "",
            seed=normalize_seed(self.seed),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.get_repeat_penalty(),
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias=self.get_logit_bias(),
            ignore_eos=bool(self.ignore_eos),
            constraint=constraint,
            denoising_overrides={name: value for name, value in denoising_values.items() if value is not None},
            stop=normalize_stop_strings(self.stop),
            skip_special_tokens=self.skip_special_tokens is not False,
            top_logprob_count=self.get_top_logprob_count(),
            stream=bool(self.stream),
            report_progress=bool(self.progress),
            report_canvas=bool(self.diffusion_visual),
            param_aliases={
                "repeat_penalty": "repetition_penalty" if self.repetition_penalty else "repeat_penalty",
                "reasoning_budget": "reasoning_budget_tokens",
            },
            **route_params,
        )

    def get_max_tokens(self) -> int | None:
        return self.merge_n_predict(self.max_tokens)

    def merge_n_predict(self, max_tokens: int | None) -> int | None:
        if self.n_predict is not None and max_tokens in (None, UNLIMITED_TOKENS):
            return self.n_predict
        if self.n_predict not in (None, UNLIMITED_TOKENS, max_tokens):
            raise build_conflict_error("n_predict", "max_tokens")
        return max_tokens

    def list_reasoning_budgets(self) -> list[int]:
        budgets = (self.reasoning_budget_tokens, self.thinking_budget_tokens, self.thinking_token_budget)
        return [budget for budget in budgets if budget is not None]

    def get_repeat_penalty(self) -> float | None:
        if self.repetition_penalty and self.repeat_penalty not in (None, self.repetition_penalty):
            raise build_conflict_error("repetition_penalty", "repeat_penalty")
        return self.repetition_penalty or self.repeat_penalty

    def get_top_logprob_count(self) -> int | None:
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs

    def get_logit_bias(self) -> dict[int, float]:
        """Return the bias by token id. In llama-server's list of pairs, a bias of false bans the token."""
        if not isinstance(self.logit_bias, list):
            return self.logit_bias or {}
        biases: dict[int, float] = {}
        for token, bias in self.logit_bias:
            if bias is True:
                raise build_field_error("logit_bias", f"gives true for token {token}, but a bias is a number or false")
            biases[token] = biases.get(token, 0.0) + (MIN_LOGIT_BIAS if bias is False else bias)
        return biases

    def iter_constraints(self) -> Iterator[Constraint]:
        yield from read_constraints(self, CONSTRAINT_KINDS)
        if outputs := self.structured_outputs:
            yield from read_constraints(outputs, STRUCTURED_OUTPUT_KINDS, "structured_outputs.")
            if outputs.json_object:
                yield Constraint("structured_outputs.json_object", "json", {"type": "object"})

    def find_constraint(self) -> Constraint | None:
        """Return the request's one output constraint. Several fields may give it, if they agree."""
        constraints = self.iter_constraints()
        if (first := next(constraints, None)) is None:
            return None
        for other in constraints:
            if (first.kind, first.value) != (other.kind, other.value):
                raise build_conflict_error(first.param, other.param)
        return first
