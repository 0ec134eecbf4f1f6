"""The tokenizer worker: a process that renders templates and tokenizes, one request at a time."""

import os
import resource
import sys
import threading
import time

import msgspec
import psutil

from ..errors import InternalError, InvalidRequestError, RequestError
from ..ipc import tokenizer_messages as messages
from ..ipc.channel import ParentChannel, trim_heap
from ..ipc.model_files import ModelFiles
from ..models.hf_config import CorruptFileError
from ..samples.record_conversion import convert_records
from ..samples.sample_context import SampleContext
from ..tokenization.chat_prompt import render_chat, tokenize_chat
from ..tokenization.chat_template import ChatTemplate
from ..tokenization.prompts import tokenize_embedding_inputs, tokenize_raw_prompt, validate_token_ids
from ..tokenization.token_pieces import split_text_by_tokens
from ..tokenization.tokenizer import Tokenizer

MAX_REQUEST_MEMORY_BYTES = 1 << 30  # for one request, above the size of the loaded worker
STACK_BYTES = 256 << 20  # llama.cpp's regexes recurse once per repeated character; unused stack is not resident
LARGE_REQUEST_SECONDS = 0.02  # after a request that took more CPU time, the worker checks its RSS
MAX_RSS_GROWTH_BYTES = 96 << 20


def load_tokenizer(model: ModelFiles) -> Tokenizer:
    """Load the model's tokenizer, importing only the library that it needs, to save memory and start-up time."""
    if model.config_directory:
        from ..tokenization.tokenizer_json import JsonTokenizer

        return JsonTokenizer(model.config_directory)
    from ..tokenization.tokenizer_gguf import GgufTokenizer

    return GgufTokenizer(model.shards[0])


class TokenizerWorker:
    def __init__(self, config: messages.TokenizerConfig) -> None:
        self.tokenizer = load_tokenizer(config.model)
        self.config_directory = config.model.config_directory
        self.embedding_tokenizer = load_tokenizer(config.embedding_model) if config.embedding_model else self.tokenizer
        sources = self.tokenizer.templates if config.chat_template is None else {"default": config.chat_template}
        self.templates = {name: ChatTemplate(source, self.tokenizer.special_tokens) for name, source in sources.items()}

    def handle_request(self, request: messages.TokenizerRequest) -> messages.TokenizerResponse:
        match request:
            case messages.ChatPromptRequest():
                return tokenize_chat(self.tokenizer, self._select_template(request), request)
            case messages.RenderChatRequest():
                text = render_chat(self.tokenizer, self._select_template(request.chat), request.chat)
                return messages.JsonBody(msgspec.json.encode({"prompt": text}))
            case messages.DecodeMediaRequest():
                # Pillow and numpy are large, and few requests need them
                from ..multimodal.media_decoding import decode_media

                return decode_media(request)
            case messages.RawPromptRequest():
                return tokenize_raw_prompt(self.tokenizer, request)
            case messages.EmbeddingInputsRequest():
                return tokenize_embedding_inputs(self.embedding_tokenizer, request)
            case messages.TokenizeTextRequest():
                return messages.JsonBody(msgspec.json.encode(self._tokenize_text(request)))
            case messages.DetokenizeIdsRequest():
                text = self.tokenizer.decode(
                    validate_token_ids(self.tokenizer, request.ids, "ids"), request.skip_special_tokens
                )
                return messages.JsonBody(msgspec.json.encode({"text": text}))
            case messages.TransformBatchRequest():
                return convert_records(
                    SampleContext(self.tokenizer, self._select_template, self.config_directory, request)
                )
            case messages.TokenizerInfoRequest():
                return self._build_info()

    def _select_template(self, request: messages.ChatPromptRequest) -> ChatTemplate:
        if request.chat_template is not None:
            return ChatTemplate(request.chat_template, self.tokenizer.special_tokens)
        template = self.templates.get("tool_use" if request.tools else "default") or self.templates.get("default")
        if template is None:
            message = "This model has no chat template. Send a raw prompt, or start the server with --chat-template."
            raise InvalidRequestError(message, "messages", "no_chat_template")
        return template

    def _tokenize_text(self, request: messages.TokenizeTextRequest) -> dict[str, object]:
        tokenizer = self.tokenizer
        prefix_ids: list[int] = []
        suffix_ids: list[int] = []
        if isinstance(request.text, messages.ChatPromptRequest):
            ids = tokenize_chat(tokenizer, self._select_template(request.text), request.text).tokens
            text = tokenizer.decode(ids, skip_special_tokens=False) if request.return_pieces else ""
        else:
            text, ids = request.text, tokenizer.encode(request.text)
            if request.add_special_tokens:
                prefix_ids, suffix_ids = tokenizer.special_affixes
        body: dict[str, object] = {
            "ids": prefix_ids + ids + suffix_ids,
            "count": len(prefix_ids) + len(ids) + len(suffix_ids),
        }
        if request.return_pieces:
            body["pieces"] = (
                [""] * len(prefix_ids) + split_text_by_tokens(tokenizer, text, ids) + [""] * len(suffix_ids)
            )
        return body

    def _build_info(self) -> messages.TokenizerInfo:
        tokenizer, template = self.tokenizer, self.templates.get("default")
        return messages.TokenizerInfo(
            pieces=tokenizer.pieces,
            control_token_ids=frozenset(tokenizer.control_tokens.values()),
            has_chat_template=template is not None,
            reasoning_start_marker=template.reasoning_markers[0] if template and template.reasoning_markers else None,
            sampling_defaults=tokenizer.sampling_defaults,
            adds_prefix_space=tokenizer.adds_prefix_space,
            decodes_by_concatenation=tokenizer.decodes_by_concatenation,
        )


def serve_requests(parent: ParentChannel[messages.TokenizerConfig | messages.TokenizerRequest]) -> None:
    config = parent.receive()
    assert isinstance(config, messages.TokenizerConfig)
    try:
        worker = TokenizerWorker(config)
    except CorruptFileError as error:
        return parent.send(messages.TokenizerErrorResponse(InternalError.__name__, error.client_message))
    except (RequestError, OSError, ValueError) as error:
        return parent.send(
            messages.TokenizerErrorResponse(InternalError.__name__, getattr(error, "strerror", None) or str(error))
        )
    _limit_memory()
    initial_rss = _measure_rss()
    parent.send(messages.TokenizerReady())
    while True:
        start_time = time.thread_time()
        parent.send(_handle_next_request(parent, worker))
        if (
            time.thread_time() - start_time > LARGE_REQUEST_SECONDS
            and _measure_rss() > initial_rss + MAX_RSS_GROWTH_BYTES
        ):
            os._exit(0)  # allocators retain the memory of a huge text, so let the pool start a new worker


def _handle_next_request(
    parent: ParentChannel[messages.TokenizerConfig | messages.TokenizerRequest], worker: TokenizerWorker
) -> messages.TokenizerResponse:
    try:
        request = parent.receive()
        assert not isinstance(request, messages.TokenizerConfig)
        return worker.handle_request(request)
    except RequestError as error:
        return messages.TokenizerErrorResponse(type(error).__name__, error.message, error.param, error.code)
    except CorruptFileError as error:
        return messages.TokenizerErrorResponse(InternalError.__name__, error.client_message)
    except MemoryError:
        message = f"Preparing this text needs more than the limit of {MAX_REQUEST_MEMORY_BYTES >> 20} MiB of memory."
        return messages.TokenizerErrorResponse(InvalidRequestError.__name__, message, code="tokenizer_memory")
    except RecursionError:
        return messages.TokenizerErrorResponse(InvalidRequestError.__name__, "The request is nested too deeply.")


def _limit_memory() -> None:
    if sys.platform == "linux":
        limit, hard_limit = (
            psutil.Process().memory_info().data + MAX_REQUEST_MEMORY_BYTES,
            resource.getrlimit(resource.RLIMIT_DATA)[1],
        )
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit))


def _measure_rss() -> int:
    trim_heap()
    return psutil.Process().memory_info().rss


if __name__ == "__main__":
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(
        target=serve_requests, args=[ParentChannel(messages.TokenizerConfig | messages.TokenizerRequest)]
    )
    thread.start()
    thread.join()
    sys.exit(1)
