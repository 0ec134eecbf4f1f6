"""Requests that belong to no wire protocol. Each protocol adapter in api/ builds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

UNLIMITED_TOKENS = -1  # generate until the model stops or the context ends
ConstraintKind = Literal["json", "gbnf", "regex", "choice"]


class RequestOrigin(NamedTuple):
    """Who sent a request. The client chooses none of these strings, so they are safe to log."""

    request_id: str
    route: str
    client_id: str  # the unit of fairness: `key_digest`, or else the address
    key_digest: str  # empty on a server with no API keys


class MediaSource(NamedTuple):
    """An image, one frame of a video, or an audio clip, as a part of a message's content."""

    param: str  # the request field that holds it, for errors
    modality: Literal["image", "video", "audio"]
    url: str
    low_detail: bool = False


class Constraint(NamedTuple):
    """What the output must match."""

    param: str  # the request field that holds it, for errors
    kind: ConstraintKind
    value: Any  # a JSON schema, the source of a grammar or pattern, or the list of choices
    is_strict: bool = True  # if false, the parts of a schema that cannot be enforced are relaxed, not rejected


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt to render with the chat template. Messages and tools have the shapes that chat templates read."""

    messages: Sequence[dict[str, Any]]  # a message's content may be a list that holds MediaSource parts
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str | dict[str, Any] = "auto"  # also "none", "required" or {"function": {"name": ...}}
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None  # "none" turns reasoning off; no effect on a model that does not reason
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template: str | None = None  # replaces the model's own


class InfillPrompt(NamedTuple):
    """Fill in the middle: the model writes what goes between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    extra_context: Sequence[tuple[str, str]] = ()  # the name and text of other files


Prompt = Conversation | InfillPrompt | str | list[int]  # a string or token ids are continued as they are


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationParams:
    """A generation request in no wire protocol. A field that is None selects the model's default."""

    prompts: Sequence[Prompt]
    choices_per_prompt: int = 1
    max_tokens: int | None = None
    default_max_tokens: int = UNLIMITED_TOKENS  # for a causal model; a diffusion model's default is its canvas length
    min_tokens: int = 0
    reasoning_budget: int | None = None  # after this many tokens of reasoning, it is closed and the answer starts
    truncate: bool = False  # shorten a prompt that does not fit, instead of rejecting it
    cache_salt: str = ""

    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    constraint: Constraint | None = None
    denoising_overrides: Mapping[str, float] = field(default_factory=dict)  # by the names in DENOISING_SETTINGS

    stop: Sequence[str] = ()
    skip_special_tokens: bool = True
    top_logprob_count: int | None = None  # None: no log-probabilities; 0: only those of the sampled tokens
    echo: bool = False  # the response repeats the prompts, with their log-probabilities if any are requested
    stream: bool = False
    report_progress: bool = False
    report_canvas: bool = False

    param_aliases: Mapping[str, str] = field(default_factory=dict)  # a field above -> the client's name, for errors

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.choices_per_prompt


class EmbeddingParams(NamedTuple):
    inputs: list[str | list[int]]
    dimensions: int | None = None
    truncate: bool = False  # keep the start of an input that is too long, instead of rejecting it
