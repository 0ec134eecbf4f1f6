"""Turns GenerationParams into tokenized prompts and engine requests, with the model's defaults and limits applied."""

import asyncio
import hashlib
import secrets
from typing import Any, NamedTuple

import orjson
from msgspec.structs import replace

from ..errors import InvalidRequestError, RequestTimeoutError, build_field_error
from ..ipc.engine_messages import EngineGenerateRequest, SamplingParams, pack_logit_bias
from ..ipc.tokenizer_messages import (
    ChatPromptRequest,
    RawPromptRequest,
    TextGrammar,
    TokenizedPrompt,
    TokenizeTextRequest,
)
from ..output.format_table import REASONING_FORMATS
from . import diffusion_params
from .engine_client import engine_request_ids
from .media_loader import MediaLoader
from .params import UNLIMITED_TOKENS, Constraint, Conversation, GenerationParams, InfillPrompt
from .request_context import RequestContext
from .served_model import ServedModel

# The distance between the seeds of one prompt's choices. It must differ from the sampler's increment between
# positions, or each choice would get the random numbers of the previous one, a token sooner.
SEED_STEP = 0xD1342543DE82EF95


class PreparedPrompt(NamedTuple):
    tokenized: TokenizedPrompt
    engine_requests: list[EngineGenerateRequest]  # one for each choice
    reasoning_end_tokens: list[int]  # what closes the reasoning when its budget runs out; empty with no budget


async def prepare_prompts(context: RequestContext, params: GenerationParams) -> list[PreparedPrompt]:
    """Raise every error that can be known before generation starts, so that it precedes any stream."""
    model = context.model
    if not (context_length := model.engine.info.context_length):
        raise InvalidRequestError(f"{model.name} only makes embeddings.", "model", "model_not_supported")
    sampling_params = build_sampling_params(model, params)
    if denoising_params := diffusion_params.build_denoising_params(model, params):
        max_tokens = diffusion_params.get_canvas_length(model.server.settings, params.max_tokens)
    else:
        max_tokens = params.default_max_tokens if params.max_tokens is None else params.max_tokens
    prompts = await tokenize_prompts(context, params, max_tokens)
    grammar = prompts[0].grammar
    if grammar and denoising_params:
        problem = "cannot be strict, required or chosen by name, since a diffusion model follows no grammar"
        raise build_field_error("tools", problem, "unsupported_parameter")
    cache_salt = context.origin.key_digest
    if params.cache_salt:
        cache_salt += ":" + hashlib.sha256(params.cache_salt.encode()).hexdigest()
    scores_prompts = params.echo and params.top_logprob_count is not None

    def build_engine_requests(prompt: TokenizedPrompt) -> list[EngineGenerateRequest]:
        # Drawn for each prompt, so that equal prompts in one request get different completions.
        seeds = derive_seeds(params.seed, params.choices_per_prompt)
        return [
            EngineGenerateRequest(
                next(engine_request_ids),
                prompt.tokens,
                context_length if max_tokens == UNLIMITED_TOKENS else max_tokens,
                replace(sampling_params, seed=seed),
                top_logprob_count=params.top_logprob_count,
                prompt_logprobs=scores_prompts and index == 0,  # the other choices share the first one's
                grammar=grammar,
                grammar_param=params.constraint.param if params.constraint else "tools",
                cache_salt=cache_salt,
                message_boundaries=prompt.message_boundaries,
                denoising_params=denoising_params,
                media=context.media.get_prompt_media(prompt),
            )
            for index, seed in enumerate(seeds)
        ]

    has_budget = params.reasoning_budget is not None
    reasoning_end_tokens = await tokenize_reasoning_end(context, prompts[0]) if has_budget else []
    return [PreparedPrompt(prompt, build_engine_requests(prompt), reasoning_end_tokens) for prompt in prompts]


async def tokenize_reasoning_end(context: RequestContext, prompt: TokenizedPrompt) -> list[int]:
    if prompt.output_format is None:  # a raw prompt's completion is all content
        return []
    text = "\n" + REASONING_FORMATS[prompt.output_format.reasoning_format].closer
    request = TokenizeTextRequest(text, add_special_tokens=False)
    tokens: list[int] = orjson.loads(
        await context.model.tokenizer_pool.request_json(request, context.origin.client_id)
    )["ids"]
    return tokens


def derive_seeds(seed: int | None, choice_count: int) -> list[int]:
    """Return a seed for each choice of one prompt. They are random if `seed` is None."""
    first_seed = secrets.randbits(64) if seed is None else seed
    return [(first_seed + index * SEED_STEP) % 2**64 for index in range(choice_count)]


def build_sampling_params(model: ServedModel, params: GenerationParams) -> SamplingParams:
    vocabulary_size = len(model.tokenizer_pool.info.pieces)
    for token in params.logit_bias:
        if not 0 <= token < vocabulary_size:
            raise build_field_error("logit_bias", f"names token {token}, but ids run from 0 to {vocabulary_size - 1}")
    values = model.sampling_defaults
    values |= {name: value for name in values if (value := getattr(params, name)) is not None}
    return SamplingParams(
        temperature=values["temperature"],
        top_k=max(int(values["top_k"]), 0),
        top_p=values["top_p"],
        min_p=values["min_p"],
        repeat_penalty=values["repeat_penalty"],
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=pack_logit_bias(dict(params.logit_bias)),
        ignore_eos=params.ignore_eos,
        min_tokens=params.min_tokens,
    )


async def tokenize_prompts(context: RequestContext, params: GenerationParams, max_tokens: int) -> list[TokenizedPrompt]:
    model, context_length = context.model, context.model.engine.info.context_length
    is_unlimited = max_tokens == UNLIMITED_TOKENS
    output_reserve = context_length // 4 if is_unlimited else min(max(max_tokens, 1), context_length // 2)
    tokenized: list[TokenizedPrompt] = []
    for prompt in params.prompts:
        request: ChatPromptRequest | RawPromptRequest
        if isinstance(prompt, Conversation):
            request = await build_chat_prompt_request(model, context.media, prompt)
        elif isinstance(prompt, InfillPrompt):
            request = RawPromptRequest(prompt.prefix, suffix=prompt.suffix, extra_context=list(prompt.extra_context))
        else:
            request = RawPromptRequest(prompt)
        request.max_prompt_tokens = context_length - 1
        request.truncate_prompt_tokens = context_length - output_reserve if params.truncate else None
        if params.constraint and not tokenized:  # one grammar serves all the prompts, and it may be large
            apply_constraint(request, params.constraint)
        tokenized.append(await model.tokenizer_pool.build_prompt(request, context.origin.client_id))
    return tokenized


async def build_chat_prompt_request(
    model: ServedModel, media: MediaLoader, conversation: Conversation
) -> ChatPromptRequest:
    """Decode the conversation's media into `media`, and return the request for a tokenizer worker."""
    template_kwargs: dict[str, Any] = {}
    effort = conversation.reasoning_effort
    if effort and (effort == "none" or model.tokenizer_pool.info.reasoning_start_marker):
        template_kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    messages, media_layouts = await media.load(conversation.messages)
    return ChatPromptRequest(
        messages,
        tools=list(conversation.tools),
        tool_choice=conversation.tool_choice,
        parallel_tool_calls=conversation.parallel_tool_calls,
        continue_final_message=conversation.continue_final_message,
        template_kwargs={**template_kwargs, **conversation.template_kwargs},
        chat_template=conversation.chat_template,
        media_layouts=media_layouts,
    )


def apply_constraint(request: ChatPromptRequest | RawPromptRequest, constraint: Constraint) -> None:
    request.constraint_param = constraint.param
    if constraint.kind == "json":
        request.json_schema, request.is_schema_strict = constraint.value, constraint.is_strict
    else:
        sources = constraint.value if constraint.kind == "choice" else [constraint.value]
        request.text_grammar = TextGrammar(constraint.kind, sources)


async def build_unqueued_chat_request(
    model: ServedModel, client_id: str, conversation: Conversation
) -> ChatPromptRequest:
    """Like `build_chat_prompt_request`, for a route that only counts or shows tokens and so keeps no media."""
    media, timeout_seconds = MediaLoader(model, client_id), model.server.settings.tokenizer_timeout
    try:
        async with asyncio.timeout(timeout_seconds):
            return await build_chat_prompt_request(model, media, conversation)
    except TimeoutError:
        message = f"Loading the media took longer than --tokenizer-timeout, {timeout_seconds:g} seconds."
        raise RequestTimeoutError(message, code="tokenizer_timeout") from None
    finally:
        media.release()


async def count_prompt_tokens(model: ServedModel, client_id: str, conversation: Conversation) -> int:
    request = await build_unqueued_chat_request(model, client_id, conversation)
    return len((await model.tokenizer_pool.build_prompt(request, client_id)).tokens)
