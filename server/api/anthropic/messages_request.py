"""The request bodies of /v1/messages and /v1/messages/count_tokens. Unknown fields are hints, and have no effect."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ...errors import build_field_error, build_unsupported_error
from ...serving.params import Constraint, Conversation, GenerationParams
from ..chat_fields import HOSTED_TOOL_TYPE, MAX_MESSAGES
from ..fields import (
    MAX_INT32,
    Probability,
    Seed,
    StopStrings,
    Temperature,
    TokenCount,
    TopK,
    normalize_seed,
    normalize_stop_strings,
)
from ..unsupported_fields import NeutralValues
from .content_blocks import InputBlock, InputMessage, convert_message, convert_system

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
EFFORTS = {"xhigh": "high", "max": "high"}  # chat templates know low, medium and high


class AnthropicTool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Annotated[str, Meta(description="disabled turns reasoning off, and any other type turns it on")]
    budget_tokens: TokenCount | None = None


class JsonOutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: JsonOutputFormat | None = None


class CountTokensRequest(Struct, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = {"compaction": (), "mcp_servers": ([],), "thread": ()}

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: Annotated[str, Meta(description="Any name is accepted")] | None = None
    system: str | list[InputBlock] | None = None
    tools: list[AnthropicTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None

    def build_conversation(self) -> Conversation:
        messages = convert_system(self.system)
        for index, message in enumerate(self.messages):
            messages += convert_message(message, f"messages[{index}]")
        last_message = messages[-1] if messages else {}
        choice = self.tool_choice or AnthropicToolChoice("auto")
        enables_thinking = self.thinking is not None and self.thinking.type != "disabled"
        effort = self.output_config and self.output_config.effort
        return Conversation(
            messages,
            tools=[tool for index, each in enumerate(self.tools or ()) if (tool := convert_tool(each, index))],
            tool_choice=TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=last_message.get("role") == "assistant" and not last_message.get("tool_calls"),
            # Clients that do not ask for thinking expect the first block to be text.
            reasoning_effort=(EFFORTS.get(effort, effort) if effort else None) if enables_thinking else "none",
            template_kwargs={"enable_thinking": True} if enables_thinking else {},
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0, le=MAX_INT32)] | None = None
    stream: bool | None = None
    stop_sequences: StopStrings | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    seed: Seed | None = None
    output_format: JsonOutputFormat | None = None  # the earlier name of output_config.format

    def to_params(self) -> GenerationParams:
        return GenerationParams(
            prompts=[self.build_conversation()],
            max_tokens=self.max_tokens,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            seed=normalize_seed(self.seed),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            constraint=self.find_constraint(),
            stop=normalize_stop_strings(self.stop_sequences),
            stream=bool(self.stream),
            param_aliases={"reasoning_budget": "thinking.budget_tokens"},
        )

    def find_constraint(self) -> Constraint | None:
        if self.output_config and self.output_config.format:
            return Constraint("output_config.format", "json", self.output_config.format.schema)
        return Constraint("output_format", "json", self.output_format.schema) if self.output_format else None


def convert_tool(tool: AnthropicTool, index: int) -> dict[str, Any] | None:
    """Return None for a tool that Anthropic would run on its own side."""
    if tool.type and HOSTED_TOOL_TYPE.match(tool.type):
        return None
    if tool.type not in (None, "custom"):  # only Anthropic's models know the schemas of bash_20250124 and the like
        raise build_unsupported_error(f"tools[{index}].type", "describe the tool with an `input_schema`")
    if not tool.name:
        raise build_field_error(f"tools[{index}].name", "is required", "missing_field")
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}
