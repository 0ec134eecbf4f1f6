"""The request bodies of Ollama's routes. `keep_alive`, and options such as `num_ctx`, are hints with no effect."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ...errors import build_conflict_error
from ...serving.params import (
    UNLIMITED_TOKENS,
    Constraint,
    Conversation,
    GenerationParams,
    InfillPrompt,
    MediaSource,
    Prompt,
)
from ...serving.served_model import ServedModel
from ..chat_fields import MAX_MESSAGES, Function, ToolCall, to_plain_data
from ..fields import (
    MAX_INT32,
    MAX_SEQUENCES,
    Penalty,
    Probability,
    RepeatPenalty,
    Seed,
    StopString,
    StopStrings,
    Temperature,
    Text,
    TopK,
    TopLogprobCount,
    normalize_seed,
    normalize_stop_strings,
)
from ..unsupported_fields import OLLAMA_FIELDS, NeutralValues


class OllamaOptions(Struct):
    num_predict: Annotated[int, Meta(ge=-2, le=MAX_INT32, description="-1 or -2: no limit")] | None = None
    seed: Seed | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Probability | None = None
    min_p: Probability | None = None
    repeat_penalty: RepeatPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    stop: StopString | StopStrings | None = None


class OllamaModelRequest(Struct, kw_only=True):
    model: str | None = None


class OllamaGenerationFields(OllamaModelRequest, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = OLLAMA_FIELDS

    stream: Annotated[bool, Meta(description="true by default")] | None = None
    options: OllamaOptions | None = None
    format: Literal["", "json"] | dict[str, Any] | None = None
    think: bool | str | None = None
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None

    def build_conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        effort = self.think if isinstance(self.think, str) else "none" if self.think is False else None
        template_kwargs = {"enable_thinking": True} if self.think is True else {}
        return Conversation(messages, reasoning_effort=effort, template_kwargs=template_kwargs)

    def build_params(self, prompt: Prompt) -> GenerationParams:
        options = self.options or OllamaOptions()
        schema = {"type": "object"} if self.format == "json" else self.format
        return GenerationParams(
            prompts=[prompt],
            max_tokens=None if options.num_predict is None else max(options.num_predict, UNLIMITED_TOKENS),
            truncate=bool(self.truncate),
            seed=normalize_seed(options.seed),
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repeat_penalty=options.repeat_penalty,
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            constraint=Constraint("format", "json", schema) if schema else None,
            stop=normalize_stop_strings(options.stop),
            top_logprob_count=(self.top_logprobs or 0) if self.logprobs else None,
            stream=self.stream is not False,
        )


class OllamaMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[Text] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTool(Struct):
    function: Function


class OllamaChatRequest(OllamaGenerationFields, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] | None = None
    tools: list[OllamaTool] | None = None

    def to_params(self, model: ServedModel) -> GenerationParams | None:
        """Return None for a request with no messages, which only asks to load the model."""
        if not self.messages:
            return None
        messages = [
            {
                "role": message.role,
                "content": build_content(message.content or "", message.images, f"messages[{index}].images"),
                "reasoning_content": message.thinking or None,
                "tool_calls": to_plain_data(message.tool_calls),
                "name": message.tool_name,
                "tool_call_id": message.tool_call_id,
            }
            for index, message in enumerate(self.messages)
        ]
        conversation = dataclasses.replace(
            self.build_conversation(messages),
            tools=to_plain_data(self.tools or []),
            continue_final_message=self.messages[-1].role == "assistant" and not self.messages[-1].tool_calls,
        )
        return self.build_params(conversation)


class OllamaGenerateRequest(OllamaGenerationFields, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    images: list[Text] | None = None
    raw: bool | None = None

    def to_params(self, model: ServedModel) -> GenerationParams | None:
        """Return None for a request with no input, which only asks to load the model."""
        if not (self.prompt or self.suffix or self.images):
            return None
        prompt = self.prompt or ""
        if self.raw or self.suffix or not (model.tokenizer_pool.info.has_chat_template or self.system or self.images):
            if self.system or self.images:
                raise build_conflict_error("system" if self.system else "images", "raw" if self.raw else "suffix")
            return self.build_params(InfillPrompt(prompt, self.suffix) if self.suffix else prompt)
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": build_content(prompt, self.images, "images")})
        return self.build_params(self.build_conversation(messages))


class OllamaEmbedRequest(OllamaModelRequest, kw_only=True):
    input: str | Annotated[list[Text], Meta(max_length=MAX_SEQUENCES)] | None = None
    truncate: Annotated[bool, Meta(description="true by default")] | None = None
    dimensions: Annotated[int, Meta(ge=0)] | None = None


class OllamaEmbeddingsRequest(OllamaModelRequest, kw_only=True):
    prompt: str | None = None


class OllamaShowRequest(OllamaModelRequest, kw_only=True):
    name: str | None = None  # the earlier name of `model`


def build_content(text: str, images: list[str] | None, param: str) -> str | list[MediaSource | dict[str, str]]:
    """Images come before the text, as in Ollama. Each is bare base64."""
    if not images:
        return text
    sources = [MediaSource(f"{param}[{index}]", "image", f"data:;base64,{data}") for index, data in enumerate(images)]
    return [*sources, {"type": "text", "text": text}]
