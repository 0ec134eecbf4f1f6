"""POST /infill: fill in the middle, with llama-server's fields, as editor plug-ins such as llama.vim send them."""

from typing import Annotated, Any, ClassVar

import orjson
from msgspec import Meta, Struct

from ...http.handler_types import CONTENT_TYPE_SSE, Request, Response
from ...serving.events import ChoiceDelta, ChoiceFinish, Completion, GenerationEvent, GenerationFinish, join_deltas
from ...serving.generation import Generation
from ...serving.params import GenerationParams, InfillPrompt
from ...serving.served_model import ServedModel
from ..extension_fields import format_timings
from ..generation_fields import GenerationFields
from ..generation_handler import serve_generation
from ..sse import KEEP_ALIVE_COMMENT, encode_sse
from ..unsupported_fields import INFILL_FIELDS, NeutralValues

DEFAULT_MAX_TOKENS = 128


class ContextFile(Struct):
    text: str
    filename: str = ""


class InfillRequest(GenerationFields, kw_only=True):
    UNSUPPORTED_FIELDS: ClassVar[NeutralValues] = INFILL_FIELDS

    input_prefix: str
    input_suffix: str
    input_extra: list[ContextFile] | None = None
    prompt: Annotated[str, Meta(description="The text between input_prefix and the cursor")] | None = None

    def to_params(self) -> GenerationParams:
        self.reject_template_fields("here, where prompts are raw")
        extra_context = [(file.filename, file.text) for file in self.input_extra or ()]
        prompt = InfillPrompt(self.input_prefix + (self.prompt or ""), self.input_suffix, extra_context)
        return self.build_params([prompt], default_max_tokens=DEFAULT_MAX_TOKENS)


async def handle_infill(model: ServedModel, request: Request, body: InfillRequest) -> Response | None:
    return await serve_generation(model, request, body.to_params(), InfillEncoder)


class InfillEncoder:
    stream_content_type = CONTENT_TYPE_SSE

    def __init__(self, generation: Generation) -> None:
        self._choice_finish = ChoiceFinish(0, "stop", None, None)

    def encode_event(self, event: GenerationEvent) -> bytes:
        match event:
            case ChoiceDelta():
                return encode_sse({"content": join_deltas(event.deltas, "content"), "stop": False})
            case ChoiceFinish():
                self._choice_finish = event
            case GenerationFinish():
                return encode_sse(format_result("", self._choice_finish, event))
        return b""

    def encode_keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    async def encode_response(self, completions: list[Completion], finish: GenerationFinish) -> Response:
        (completion,) = completions
        return Response(
            orjson.dumps(format_result(join_deltas(completion.deltas, "content"), completion.finish, finish))
        )


def format_result(content: str, choice_finish: ChoiceFinish, finish: GenerationFinish) -> dict[str, Any]:
    usage = finish.usage
    return {
        "content": content,
        "stop": True,
        "stop_type": "limit" if choice_finish.reason == "length" else "word" if choice_finish.stop_string else "eos",
        "stopping_word": choice_finish.stop_string or "",
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "tokens_predicted": usage.completion_tokens,
        "truncated": bool(usage.truncated_tokens),
        "timings": format_timings(finish.timings),
    }
