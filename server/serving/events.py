"""What a generation reports, in no wire protocol. Each protocol adapter in api/ encodes these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..ipc.engine_messages import TokenLogprob
from ..output.output_parser import OutputDelta

FinishReason = Literal["stop", "length", "tool_calls"]
ScoredToken = tuple[int, TokenLogprob]


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0  # each prompt counts once, however many choices it has
    cached_tokens: int = 0  # part of prompt_tokens
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # part of completion_tokens
    truncated_tokens: int = 0  # these two were removed from the prompts to make them fit
    truncated_messages: int = 0


class Timings(NamedTuple):
    queue_ms: float
    first_token_ms: float
    tokens_per_second: float
    denoising_steps: int | None  # of a diffusion model: the maximum over the choices


class GenerationStart(NamedTuple):
    """The first event. The prompts are tokenized and queued."""

    usage: Usage


class QueueProgress(NamedTuple):
    position: int  # 1 is next


class PrefillProgress(NamedTuple):
    prefilled_tokens: int  # 0 only in the first of these events
    total_tokens: int
    cached_tokens: int


class CanvasProgress(NamedTuple):
    step: int
    max_steps: int
    pieces: list[str | None]  # None for a masked position


class ChoiceDelta(NamedTuple):
    """What one token added to a choice: text, reasoning, the start of a tool call, or its arguments."""

    choice_index: int
    deltas: list[OutputDelta]
    scored_tokens: Sequence[ScoredToken]


class ChoiceFinish(NamedTuple):
    choice_index: int
    reason: FinishReason
    stop_string: str | None  # the one that matched
    end_token: ScoredToken | None  # with log-probabilities: the end-of-generation token, if one was sampled


class GenerationFinish(NamedTuple):
    """The last event, unless the generation raises."""

    usage: Usage
    timings: Timings


ProgressEvent = QueueProgress | PrefillProgress | CanvasProgress
GenerationEvent = GenerationStart | ProgressEvent | ChoiceDelta | ChoiceFinish | GenerationFinish


@dataclass(slots=True)
class Completion:
    """All the events of one choice, for a response that is not streamed."""

    finish: ChoiceFinish = field(init=False)
    deltas: list[OutputDelta] = field(default_factory=list)
    scored_tokens: list[ScoredToken] = field(default_factory=list)

    def add_event(self, event: ChoiceDelta | ChoiceFinish) -> None:
        if isinstance(event, ChoiceFinish):
            self.finish = event
        else:
            self.deltas += event.deltas
            self.scored_tokens += event.scored_tokens


def join_deltas(deltas: Sequence[OutputDelta], kind: Literal["content", "reasoning"]) -> str:
    return "".join(delta.text for delta in deltas if delta.kind == kind)
