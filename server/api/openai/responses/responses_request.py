"""The request body of /v1/responses and /v1/responses/input_tokens. Unknown fields are hints, and have no effect."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import orjson
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from ....errors import build_field_error
from ....serving.params import Constraint, Conversation, GenerationParams
from ....serving.served_model import ServedModel
from ...chat_fields import MAX_MESSAGES, Message
from ...fields import TokenCount, TopLogprobCount
from ...unsupported_fields import CHAT_FIELDS, NeutralValues
from ..openai_fields import OpenAIFields
from .input_items import convert_items
from .item_fields import JsonObject, dump_field, read_object
from .item_history import LocatedItem
from .tool_table import ToolTable, ToolUpdate

INPUT_DESCRIPTION = "Text, or items: message, reasoning, function_call, custom_tool_call, their outputs, item_reference"


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    context: Annotated[str, Meta(description="current_turn drops the reasoning of earlier turns")] | None = None


class ConfigurationUpdate(Struct):
    reasoning: ReasoningConfig | None = None
    text: TextConfig | None = None
    tools: ToolUpdate | None = None


class AdditionalTools(Struct):
    tools: list[JsonObject]


class ResponsesRequest(OpenAIFields, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = {
        **CHAT_FIELDS,
        "background": (False,),
        "conversation": (),
        "min_tokens": (0,),
        "n": (1,),
        "prompt": (),
        "prompt_cache_options": {"prewarm": (False,)},
    }

    input: str | Annotated[list[JsonObject], Meta(max_length=MAX_MESSAGES, description=INPUT_DESCRIPTION)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: Annotated[list[JsonObject], Meta(description="function, custom or namespace; others are hints")] | None = (
        None
    )
    tool_choice: Literal["auto", "none", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    max_output_tokens: TokenCount | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: TopLogprobCount | None = None
    include: list[str] | None = None
    metadata: JsonObject | None = None
    prompt_cache_options: JsonObject | None = None

    def list_input_items(self) -> list[JsonObject]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    def apply_settings(self, items: list[LocatedItem]) -> ToolTable:
        """Apply the items that change `reasoning`, `text` or `tools`, and return the resulting tools."""
        tools = ToolTable()
        tools.add_tools(self.tools or [], "tools")
        for param, fields in items:
            if fields.get("type") in ("additional_tools", "tool_search_output"):
                tools.add_tools(read_object(fields, AdditionalTools, param).tools, f"{param}.tools")
            elif fields.get("type") == "configuration_update":
                update = read_object(fields, ConfigurationUpdate, param)
                self.text = update.text or self.text
                if update.reasoning and update.reasoning.effort:
                    self.reasoning = replace(self.reasoning or ReasoningConfig(), effort=update.reasoning.effort)
                if update.tools:
                    tools.apply_update(update.tools, f"{param}.tools")
        return tools

    def to_conversation(self, model: ServedModel, items: list[LocatedItem], tools: ToolTable) -> Conversation:
        messages, reasoning = convert_items(items, tools), self.reasoning or ReasoningConfig()
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise build_field_error("input", "is required, and must hold a message", "missing_field")
        if reasoning.context == "current_turn":
            turn_start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
            for message in messages[:turn_start]:
                message.pop("reasoning_content", None)
        # The template fields depend only on the last message. This API continues it only on request.
        can_continue = messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"]
        stand_in = Message("assistant" if can_continue and self.continue_final_message else "user", "")
        conversation = self.build_conversation(model.server.settings, [stand_in])
        return dataclasses.replace(
            conversation,
            messages=[*conversation.messages[:-1], *messages],
            tools=tools.list_functions(),
            tool_choice=tools.convert_tool_choice(self.tool_choice or "auto"),
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=reasoning.effort,
        )

    def to_params(self, model: ServedModel, items: list[LocatedItem], tools: ToolTable) -> GenerationParams:
        self.reject_foreign_token_ids(model.name)
        params = self.build_params([self.to_conversation(model, items, tools)])
        return dataclasses.replace(params, truncate=params.truncate or self.truncation == "auto")

    def get_max_tokens(self) -> int | None:
        return super().get_max_tokens() if self.max_output_tokens is None else self.max_output_tokens

    def get_top_logprob_count(self) -> int | None:
        is_included = "message.output_text.logprobs" in (self.include or ())
        return self.top_logprobs or (0 if is_included else super().get_top_logprob_count())

    def iter_constraints(self) -> Iterator[Constraint]:
        text_format = self.text.format if self.text else None
        if text_format and text_format.schema is not None and text_format.type != "text":
            yield Constraint("text.format", "json", text_format.schema, text_format.strict is not False)
        elif text_format and text_format.type == "json_schema":
            raise build_field_error("text.format.schema", "is required when the type is json_schema", "missing_field")
        elif text_format and text_format.type == "json_object":
            yield Constraint("text.format", "json", {"type": "object"})
        yield from super().iter_constraints()

    def format_echoed_fields(self) -> JsonObject:
        """Return the fields that a response repeats. They are encoded once, because several events carry them."""
        text_format = (self.text and self.text.format) or TextFormat("text")
        fields: dict[str, Any] = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "store": self.store is not False,
            "temperature": self.temperature,
            "text": {"format": {name: value for name, value in asdict(text_format).items() if value is not None}},
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "top_p": self.top_p,
            "truncation": self.truncation or "disabled",
        }
        return {name: orjson.Fragment(dump_field(value, name)) for name, value in fields.items()}
