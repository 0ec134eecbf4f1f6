"""POST /v1/chat/completions: its request schema, its handler and the encoder of its response."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, Literal

from msgspec import Struct

from ...errors import build_conflict_error, build_field_error, build_unsupported_error
from ...http.handler_types import Request, Response
from ...output.output_parser import OutputDelta
from ...serving.events import ChoiceDelta, ChoiceFinish, Completion, ScoredToken
from ...serving.generation import Generation
from ...serving.params import Conversation, GenerationParams
from ...serving.served_model import ServedModel
from ..chat_fields import Messages, NamedToolChoice, Tool
from ..custom_tools import extract_custom_input
from ..fields import TokenCount, TopLogprobCount
from ..generation_handler import serve_generation
from ..logprobs import format_logprob_entries
from ..output_blocks import OutputBlock, create_call_id
from ..unsupported_fields import CHAT_FIELDS, NeutralValues
from .envelope import EnvelopeEncoder
from .openai_fields import OpenAIFields

DELTA_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class Reasoning(Struct):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: TokenCount | None = None


class ChatRequest(OpenAIFields, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = CHAT_FIELDS

    messages: Messages
    top_logprobs: TopLogprobCount | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None  # Ollama's and OpenRouter's form of reasoning_effort
    # Declared so that they are rejected, not ignored:
    function_call: Any = None
    functions: Any = None

    def to_params(self, model: ServedModel) -> GenerationParams:
        self.reject_foreign_token_ids(model.name)
        if self.functions or self.function_call:
            param = "functions" if self.functions else "function_call"
            raise build_unsupported_error(param, "use `tools` and `tool_choice`")
        if self.min_tokens and self.tool_choice not in (None, "auto", "none"):
            raise build_conflict_error("min_tokens", "tool_choice")
        return self.build_params([self.to_conversation(model)], choices_per_prompt=self.n or 1)

    def to_conversation(self, model: ServedModel) -> Conversation:
        conversation = self.build_conversation(model.server.settings, self.messages, self.tools)
        enables_reasoning = self.reasoning and self.reasoning.enabled and not self.reasoning.effort
        thinking_kwargs = {"enable_thinking": True} if enables_reasoning and self.enable_thinking is None else {}
        choice = self.tool_choice or "auto"
        return dataclasses.replace(
            conversation,
            tool_choice=choice.to_tool_choice() if isinstance(choice, NamedToolChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=self.get_reasoning_effort(),
            template_kwargs={**conversation.template_kwargs, **thinking_kwargs},
        )

    def get_reasoning_effort(self) -> str | None:
        effort = self.reasoning and ("none" if self.reasoning.enabled is False else self.reasoning.effort)
        if effort and self.reasoning_effort not in (None, effort):
            raise build_conflict_error("reasoning", "reasoning_effort")
        return effort or self.reasoning_effort

    def list_reasoning_budgets(self) -> list[int]:
        budget = self.reasoning.max_tokens if self.reasoning else None
        return super().list_reasoning_budgets() + ([] if budget is None else [budget])

    def get_top_logprob_count(self) -> int | None:
        count = super().get_top_logprob_count()
        if self.top_logprobs and count is None:
            raise build_field_error("top_logprobs", "needs `logprobs` to be true")
        return self.top_logprobs or count


async def handle_chat_completions(model: ServedModel, request: Request, body: ChatRequest) -> Response | None:
    custom_tool_names = {tool.custom.name for tool in body.tools or () if tool.type == "custom" and tool.custom}
    create_encoder = partial(ChatEncoder, includes_usage=body.includes_usage, custom_tool_names=custom_tool_names)
    return await serve_generation(model, request, body.to_params(model), create_encoder)


class ChatEncoder(EnvelopeEncoder):
    def __init__(self, generation: Generation, includes_usage: bool, custom_tool_names: set[str]) -> None:
        object_type = "chat.completion.chunk" if generation.params.stream else "chat.completion"
        super().__init__(generation, "chatcmpl", object_type, includes_usage)
        self._custom_tool_names = custom_tool_names
        # The open call of a custom tool and its index, by choice index. Its input is known only once it is whole.
        self._custom_calls: dict[int, tuple[int, OutputBlock]] = {}

    def format_opening_choices(self) -> list[dict[str, Any]]:
        choice_indexes = range(self.generation.params.choice_count)
        return [format_chunk_choice(index, {"role": "assistant", "content": ""}) for index in choice_indexes]

    def format_delta(self, event: ChoiceDelta) -> dict[str, Any]:
        index, deltas, scored_tokens = event
        if len(deltas) == 1 and deltas[0].kind == "content" and not scored_tokens:
            return format_chunk_choice(index, {"content": deltas[0].text})
        return format_chunk_choice(index, self._format_fields(index, deltas), self._format_logprobs(scored_tokens))

    def format_finish(self, event: ChoiceFinish) -> dict[str, Any]:
        fields = self._format_fields(event.choice_index, [], is_final=True)
        return format_chunk_choice(event.choice_index, fields, finish_reason=event.reason)

    def format_completion(self, completion: Completion) -> dict[str, Any]:
        index = completion.finish.choice_index
        fields = self._format_fields(index, completion.deltas, is_final=True)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if "tool_calls" in fields else "", "refusal": None}
        return {
            "index": index,
            "message": message | fields,
            "logprobs": self._format_logprobs(completion.scored_tokens),
            "finish_reason": completion.finish.reason,
        }

    def _format_fields(self, choice_index: int, deltas: list[OutputDelta], is_final: bool = False) -> dict[str, Any]:
        """Buffer a custom call until the next call or the end, so that calls are sent in the order of their indexes."""
        if not self._custom_tool_names:
            return format_message_fields(deltas)
        other_deltas, custom_calls = [], []
        for delta in deltas:
            kind, text, call_index = delta
            if kind == "call":
                custom_calls += self._close_custom_call(choice_index)
            if kind == "call" and text in self._custom_tool_names:
                self._custom_calls[choice_index] = (call_index, OutputBlock("call", text, create_call_id()))
            elif kind == "arguments" and choice_index in self._custom_calls:
                self._custom_calls[choice_index][1].parts.append(text)
            else:
                other_deltas.append(delta)
        if is_final:
            custom_calls += self._close_custom_call(choice_index)
        fields = format_message_fields(other_deltas)
        if custom_calls:
            fields["tool_calls"] = sorted([*fields.get("tool_calls", ()), *custom_calls], key=itemgetter("index"))
        return fields

    def _close_custom_call(self, choice_index: int) -> list[dict[str, Any]]:
        if choice_index not in self._custom_calls:
            return []
        call_index, call = self._custom_calls.pop(choice_index)
        custom = {"name": call.tool_name, "input": extract_custom_input(call)}
        return [{"index": call_index, "id": call.call_id, "type": "custom", "custom": custom}]

    def _format_logprobs(self, scored_tokens: Sequence[ScoredToken]) -> dict[str, Any] | None:
        if self.generation.params.top_logprob_count is None:
            return None
        info = self.generation.context.model.tokenizer_pool.info
        return {"content": format_logprob_entries(info, scored_tokens), "refusal": None}


def format_chunk_choice(
    index: int, delta: dict[str, Any], logprobs: Any = None, finish_reason: str | None = None
) -> dict[str, Any]:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def format_message_fields(deltas: list[OutputDelta]) -> dict[str, Any]:
    """Join the deltas of one token, or of a whole completion."""
    texts: dict[str, list[str]] = {}
    calls: dict[int, dict[str, Any]] = {}
    for kind, text, index in deltas:
        if kind == "call":
            function = {"name": text, "arguments": ""}
            calls[index] = {"index": index, "id": create_call_id(), "type": "function", "function": function}
        elif kind == "arguments":
            calls.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += text
        else:
            texts.setdefault(DELTA_FIELDS[kind], []).append(text)
    fields: dict[str, Any] = {name: "".join(parts) for name, parts in texts.items()}
    return fields | {"tool_calls": list(calls.values())} if calls else fields
