"""Real tokenizers and templates, each loaded once."""

import json
import tempfile
from functools import cache
from pathlib import Path

from gguf import TokenType
from huggingface_hub import snapshot_download

from server.ipc.model_files import ModelFiles
from server.ipc.tokenizer_messages import ChatPromptRequest
from server.tokenization.chat_prompt import tokenize_chat
from server.tokenization.chat_template import ChatTemplate
from server.workers.tokenizer_worker import load_tokenizer
from tests.archive import get_llama_cpp_source
from tests.models.tiny import write_tiny_model
from tests.output.outputs import MARKERS
from tests.tokenization.samples import TOKENIZERS

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
# Real models have a token for each marker, flagged as a control token or not. llama.cpp's vocabularies lack most.
MARKER_VOCABULARIES = {"added markers": TokenType.USER_DEFINED, "control markers": TokenType.CONTROL}
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()


@cache
def get_model_files(name):
    """`name` is a key of TOKENIZERS or MARKER_VOCABULARIES, or the name of a vocabulary in llama.cpp's archive."""
    if name in MARKER_VOCABULARIES or name == "no markers":
        path = write_tiny_model(
            Path(TEMPORARY_DIRECTORY.name, name),
            vocabulary_size=512,
            added_tokens=dict.fromkeys(MARKERS, MARKER_VOCABULARIES[name]) if name in MARKER_VOCABULARIES else {},
        )
        return ModelFiles(name, [str(path)])
    if name in TOKENIZERS:
        return ModelFiles(name, [], snapshot_download(TOKENIZERS[name], allow_patterns=["tokenizer*.json"]))
    return ModelFiles(name, [str(get_llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf")])


@cache
def get_tokenizer(name):
    return load_tokenizer(get_model_files(name))


def read_template_source(name):
    return (get_llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text()


@cache
def get_template(name=None, vocabulary="byte-level"):
    source = read_template_source(name) if name else get_tokenizer(vocabulary).templates["default"]
    return ChatTemplate(source, get_tokenizer(vocabulary).special_tokens)


def build_chat_prompt(messages, name=None, vocabulary="byte-level", **options):
    return tokenize_chat(
        get_tokenizer(vocabulary), get_template(name, vocabulary), ChatPromptRequest(messages, **options)
    )


def chat_text(messages, name=None, **options):
    return get_tokenizer("byte-level").decode(
        build_chat_prompt(messages, name, **options).tokens, skip_special_tokens=False
    )
