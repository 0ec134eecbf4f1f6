"""Messages and tools in OpenAI's chat shape, and the fields that control the chat template."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ..errors import build_field_error
from ..serving.params import Conversation, MediaSource
from ..settings import Settings
from .custom_tools import convert_custom_call, convert_custom_tool
from .fields import Text

MAX_MESSAGES = 16_384  # each costs the API server some microseconds, during which no stream is served
CLIENT_TOOL_TYPES = ("function", "custom")
# Tools that a provider runs on its own side. Their types often end in a version, as in web_search_20250305.
HOSTED_TOOL_TYPE = re.compile(
    r"web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation|mcp"
)


class ImageUrl(Struct):
    url: Text
    detail: Literal["auto", "low", "high", "original"] | None = None


class InputAudio(Struct):
    data: Text
    format: Literal["wav", "mp3"] | None = None


class Part(Struct, omit_defaults=True):
    """A content part of a message. It has the one field that its `type` names."""

    type: Literal["text", "refusal", "image_url", "video", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | Text | None = None
    video: Annotated[list[Text], Meta(min_length=1, description="The URL of each frame")] | None = None
    input_audio: InputAudio | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of type {self.type} needs `{self.type}`")


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(Struct):
    name: str
    input: str = ""


class ToolCall(Struct, omit_defaults=True):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None
    type: Literal["function", "custom"] | None = None

    def __post_init__(self) -> None:
        if not (self.function or self.custom):
            raise ValueError("a tool call needs `function` or `custom`")


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for reasoning_content
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs `content`")


ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomToolGrammar(Struct):
    definition: str


class CustomToolFormat(Struct):
    grammar: CustomToolGrammar | None = None


class CustomTool(Struct):
    name: ToolName
    description: str | None = None
    format: CustomToolFormat | None = None


class Tool(Struct):
    type: Annotated[str, Meta(description="function or custom. A hosted tool, such as web_search, has no effect.")]
    function: Function | None = None
    custom: CustomTool | None = None

    def __post_init__(self) -> None:
        if self.type not in CLIENT_TOOL_TYPES and not HOSTED_TOOL_TYPE.match(self.type):
            raise ValueError(f"`type` must be 'function', 'custom' or that of a hosted tool, not {self.type[:60]!r}")
        if self.type in CLIENT_TOOL_TYPES and getattr(self, self.type) is None:
            raise ValueError(f"a tool of type {self.type} needs `{self.type}`")

    def to_function(self) -> dict[str, Any]:
        if self.type == "custom" and (custom := self.custom):
            grammar = custom.format.grammar if custom.format else None
            return convert_custom_tool(custom.name, custom.description, grammar.definition if grammar else None)
        return {"type": "function", "function": to_plain_data(self.function)}


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class NamedToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"a tool choice of type {self.type} needs `{self.type}`")

    def to_tool_choice(self) -> dict[str, Any]:
        if self.type == "allowed_tools" and self.allowed_tools:
            functions = (tool.function or tool.custom for tool in self.allowed_tools.tools)
            return {"mode": self.allowed_tools.mode, "names": [function.name for function in functions if function]}
        return {"function": {"name": getattr(self, self.type).name}}


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class TemplateFields(Struct, kw_only=True):
    """The fields that control how messages become a prompt."""

    system: str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None

    def build_conversation(
        self, settings: Settings, messages: Sequence[Message], tools: list[Tool] | None = None
    ) -> Conversation:
        if self.chat_template is not None and not settings.allow_request_templates:
            problem = "is honoured only by a server started with --allow-request-templates"
            raise build_field_error("chat_template", problem)
        can_continue = messages[-1].role == "assistant" and not messages[-1].tool_calls
        if self.continue_final_message and not can_continue:
            problem = "needs a last message from the assistant, with no tool calls"
            raise build_field_error("continue_final_message", problem)
        system_messages = [{"role": "system", "content": self.system}] if self.system else []
        thinking_kwargs = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return Conversation(
            system_messages + convert_messages(messages),
            tools=[tool.to_function() for tool in tools or () if tool.type in CLIENT_TOOL_TYPES],
            continue_final_message=can_continue and self.continue_final_message is not False,
            template_kwargs=(self.chat_template_kwargs or {}) | thinking_kwargs,
            chat_template=self.chat_template,
        )

    def reject_template_fields(self, circumstance: str) -> None:
        for name in ("system", "chat_template", "continue_final_message"):
            if getattr(self, name):
                raise build_field_error(name, f"cannot be used {circumstance}")


def to_plain_data(value: object) -> Any:
    """Replace Structs by dicts."""
    try:
        return msgspec.to_builtins(value)
    except RecursionError:
        raise build_field_error("messages", "or `tools` is nested too deeply") from None


def convert_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    converted: list[dict[str, Any]] = to_plain_data(messages)
    for message_index, message in enumerate(messages):
        if isinstance(message.content, list):
            converted[message_index]["content"] = [
                converted_part
                for part_index, part in enumerate(message.content)
                for converted_part in convert_part(part, f"messages[{message_index}].content[{part_index}]")
            ]
        for call_index, call in enumerate(message.tool_calls or ()):
            if call.custom:
                function = convert_custom_call(call.custom.name, call.custom.input)
                converted[message_index]["tool_calls"][call_index] = {"id": call.id, "function": function}
    return converted


def convert_part(part: Part, param: str) -> Iterator[dict[str, Any] | MediaSource]:
    """Yield the part as a dict or, for media, one source for each image, video frame or audio clip."""
    if part.type == "image_url" and (image := part.image_url):
        url, low_detail = (image, False) if isinstance(image, str) else (image.url, image.detail == "low")
        yield MediaSource(param, "image", url, low_detail)
    elif part.type == "video" and part.video:
        for index, url in enumerate(part.video):
            yield MediaSource(f"{param}.video[{index}]", "video", url, low_detail=True)
    elif part.type == "input_audio" and (audio := part.input_audio):
        is_url = ":" in audio.data[:8]  # OpenAI's form is bare base64
        yield MediaSource(param, "audio", audio.data if is_url else f"data:;base64,{audio.data}")
    else:
        yield to_plain_data(part)
