"""The one path of every route that generates: GenerationParams in, generation events out."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from ..ipc.engine_messages import CanvasState, EngineGenerateRequest, EngineOutput, TokenLogprob
from . import output_budget
from .choice_decoder import ChoiceDecoder, decode_canvas
from .events import (
    CanvasProgress,
    ChoiceDelta,
    ChoiceFinish,
    Completion,
    GenerationEvent,
    GenerationFinish,
    GenerationStart,
    PrefillProgress,
    QueueProgress,
)
from .params import GenerationParams
from .preprocessing import PreparedPrompt, prepare_prompts
from .request_context import RequestContext

QUEUE_POLL_SECONDS = 0.25  # how often a waiting stream that asked for progress checks its position


@dataclass(eq=False, slots=True)
class Choice:
    index: int
    request: EngineGenerateRequest
    decoder: ChoiceDecoder
    reasoning_end_tokens: list[int]
    reported_prefill_tokens: int = 0
    last_token_time: float = 0.0  # 0 until its first token


async def start_generation(context: RequestContext, params: GenerationParams) -> "Generation":
    generation = Generation(context, params, await prepare_prompts(context, params))
    generation.start()
    return generation


class Generation:
    """The choices of one request: queues their engine requests, and turns the engine's outputs into events.

    Consume it with `iter_event_batches` if `params.stream` is set, and otherwise with `collect`.
    """

    def __init__(self, context: RequestContext, params: GenerationParams, prompts: list[PreparedPrompt]) -> None:
        self.context, self.params = context, params
        self.prompts = [prompt.tokenized for prompt in prompts]
        self.prompt_logprobs: dict[int, list[TokenLogprob]] = {}  # by prompt index; set before its choices' events
        self._events: list[GenerationEvent] = []
        self._completions = [] if params.stream else [Completion() for _ in range(params.choice_count)]
        self._consumer_is_waiting = False
        self._backlog_bytes = 0  # estimated, of the events that came while the consumer was busy
        self._bytes_per_token = output_budget.estimate_token_bytes(params.top_logprob_count)
        self._reports_progress = params.stream and params.report_progress
        self._prefilled_tokens = 0
        self._choices: list[Choice] = []
        info, emit_event = context.model.tokenizer_pool.info, self._add_event if params.stream else self._add_to_choice
        for prompt, engine_requests, reasoning_end_tokens in prompts:
            for request in engine_requests:
                decoder = ChoiceDecoder(len(self._choices), info, prompt.output_format, params, emit_event)
                self._choices.append(Choice(len(self._choices), request, decoder, reasoning_end_tokens))

    def start(self) -> None:
        context, params, usage = self.context, self.params, self.context.usage
        for prompt in self.prompts:
            usage.prompt_tokens += len(prompt.tokens)
            usage.truncated_tokens += prompt.truncated_tokens
            usage.truncated_messages += prompt.truncated_messages
        scores_prompts = self._choices[0].request.prompt_logprobs
        if params.echo:
            bytes_per_token = self._bytes_per_token if scores_prompts else output_budget.ECHO_BYTES
            copy_count = 1 if params.stream else params.choices_per_prompt
            byte_count = usage.prompt_tokens * bytes_per_token * copy_count
            context.model.server.output_budget.reserve(context.set_suspended, byte_count)
        if not params.stream:
            context.on_timeout = self._finish_early
        # A prompt is scored once, by its first choice. The others are queued when the scores have come.
        self._enqueue_choices(self._choices[:: params.choices_per_prompt] if scores_prompts else self._choices)

    async def collect(self) -> tuple[list[Completion], GenerationFinish]:
        await self.context.wait_until_finished()
        return self._completions, self._build_finish_event()

    async def iter_event_batches(self) -> AsyncIterator[list[GenerationEvent]]:
        """Yield all the events since the last batch. A consumer that falls behind suspends its own request only."""
        context = self.context
        yield [GenerationStart(context.usage)]
        if self._reports_progress:
            async for event in self._iter_queue_progress():
                yield [event]
        while True:
            context.changed.clear()
            events, self._events, self._backlog_bytes = self._events, [], 0
            if context.error:
                yield events
                raise context.error
            if context.is_finished:
                yield [*events, self._build_finish_event()]
                return
            context.set_suspended(False)
            yield events
            self._consumer_is_waiting = True
            await context.changed.wait()
            self._consumer_is_waiting = False

    async def _iter_queue_progress(self) -> AsyncIterator[GenerationEvent]:
        context, reported_position = self.context, 0
        while not context.start_time:
            if (position := context.model.queue.get_position(context.queue_entry)) != reported_position:
                reported_position = position
                yield QueueProgress(position)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(context.changed.wait(), QUEUE_POLL_SECONDS)
        yield PrefillProgress(0, context.usage.prompt_tokens, 0)

    def _build_finish_event(self) -> GenerationFinish:
        return GenerationFinish(self.context.usage, self.context.compute_timings())

    def _add_event(self, event: GenerationEvent) -> None:
        self._events.append(event)
        self.context.changed.set()

    def _add_to_choice(self, event: ChoiceDelta | ChoiceFinish) -> None:
        self._completions[event.choice_index].add_event(event)

    def _enqueue_choices(self, choices: list[Choice], at_head: bool = False) -> None:
        self.context.enqueue([(choice.request, partial(self._handle_output, choice)) for choice in choices], at_head)

    def _handle_output(self, choice: Choice, output: EngineOutput) -> None:
        """Turn one engine output into events. This runs for every sequence in every step, so it must stay cheap."""
        if not choice.last_token_time and choice.index % self.params.choices_per_prompt == 0:
            self._handle_prefill(choice, output)
        if token_count := choice.decoder.process_tokens(output):
            choice.last_token_time = self.context.record_tokens(token_count, choice.last_token_time)
        if choice.decoder.exceeded_reasoning_budget:
            output = self._close_reasoning(choice, len(output.new_tokens) - token_count)
        if output.canvas:
            token_count += self._handle_canvas(choice, output.canvas)
        if output.finish_reason or choice.decoder.processor.stopped:
            self._finish_choice(choice, output)
            self.context.finish_engine_request(choice.request.id)
        self._count_buffered_output(token_count)

    def _handle_prefill(self, choice: Choice, output: EngineOutput) -> None:
        """Follow a prompt's prefill through its first choice."""
        usage, prompt_length = self.context.usage, len(choice.request.prompt_tokens)
        is_prefilled = bool(output.new_tokens or output.finish_reason)
        prefilled_tokens = prompt_length if is_prefilled else min(output.prefilled_token_count, prompt_length)
        cached_tokens = usage.cached_tokens + output.cached_token_count
        if self._reports_progress and prefilled_tokens > choice.reported_prefill_tokens:
            self._prefilled_tokens += prefilled_tokens - choice.reported_prefill_tokens
            choice.reported_prefill_tokens = prefilled_tokens
            self._add_event(PrefillProgress(self._prefilled_tokens, usage.prompt_tokens, cached_tokens))
        if not is_prefilled:
            return
        usage.cached_tokens, metrics = cached_tokens, self.context.model.server.metrics
        metrics.prompt_tokens += prompt_length
        metrics.cached_tokens += output.cached_token_count
        if choice.request.prompt_logprobs:
            choices_per_prompt = self.params.choices_per_prompt
            self.prompt_logprobs[choice.index // choices_per_prompt] = output.prompt_logprobs
            self._enqueue_choices(self._choices[choice.index + 1 : choice.index + choices_per_prompt], at_head=True)

    def _close_reasoning(self, choice: Choice, excess_token_count: int) -> EngineOutput:
        """Replace the tokens beyond the reasoning budget by its end marker. Return the replacement output."""
        request, context = choice.request, self.context
        generated = context.get_output_tokens(request.id)
        output_tokens = generated[: len(generated) - excess_token_count] + choice.reasoning_end_tokens
        max_tokens = min(request.max_tokens, context.model.engine.info.context_length - len(request.prompt_tokens))
        if len(output_tokens) >= max_tokens:
            return EngineOutput(request.id, finish_reason="length")
        choice.decoder.close_reasoning(choice.reasoning_end_tokens)
        context.usage.completion_tokens += len(choice.reasoning_end_tokens)
        context.restart_engine_request(request.id, output_tokens)
        return EngineOutput(request.id)

    def _handle_canvas(self, choice: Choice, canvas: CanvasState) -> int:
        """Return the number of tokens that the progress event holds."""
        context, denoising_params = self.context, choice.request.denoising_params
        context.denoising_steps = max(context.denoising_steps or 0, canvas.step)
        if self.params.report_canvas and denoising_params and not choice.decoder.processor.stopped:
            pieces = decode_canvas(context.model.tokenizer_pool.info, canvas)
            self._add_event(CanvasProgress(canvas.step, denoising_params.max_steps, pieces))
            return len(pieces)
        return 0

    def _finish_choice(self, choice: Choice, output: EngineOutput) -> None:
        choice.decoder.emit_finish(output.finish_reason == "length", output.end_token)
        self.context.usage.reasoning_tokens += choice.decoder.processor.reasoning_tokens
        if choice.decoder.finish_reason == "length":
            self.context.outcome = "length"

    def _finish_early(self) -> bool:
        """Finish every choice with `length`, unless there is no text yet or a prompt's scores are missing."""
        lacks_scores = self._choices[0].request.prompt_logprobs and len(self.prompt_logprobs) < len(self.prompts)
        if lacks_scores or not self.context.usage.completion_tokens:
            return False
        self.context.cancel_engine_requests()
        for choice in self._choices:
            if not choice.decoder.finish_reason:
                self._finish_choice(choice, EngineOutput(choice.request.id, finish_reason="length"))
        return True

    def _count_buffered_output(self, token_count: int) -> None:
        """Apply backpressure to a stream, and the output budget to any other response."""
        context, byte_count = self.context, token_count * self._bytes_per_token
        if not self.params.stream:
            if not context.model.server.output_budget.add(context.set_suspended, byte_count):
                context.close_with_error(output_budget.build_too_large_error("stream"))
        elif not self._consumer_is_waiting:
            self._backlog_bytes += byte_count
        if self._backlog_bytes > output_budget.MAX_STREAM_BYTES:
            context.set_suspended(True)
