"""llama.cpp's tokenizer, for the engine and the tokenizer workers."""

import ctypes
from typing import Any

import llama_cpp as lib


def get_suppressed_tokens(pointer: Any) -> frozenset[int]:
    """Return the ids in the GGUF's tokenizer.ggml.suppress_tokens that are in the vocabulary at `pointer`."""
    count, size = ctypes.c_int32(), lib.llama_vocab_n_tokens(pointer)
    ids: Any = lib.llama_vocab_get_suppress_tokens(pointer, ctypes.pointer(count))
    return frozenset(token for token in ids[: count.value] if 0 <= token < size)


class LlamaVocabulary:
    def __init__(self, pointer: Any) -> None:
        self._pointer, self._buffer = pointer, ctypes.create_string_buffer(1 << 16)
        self.size: int = lib.llama_vocab_n_tokens(pointer)

    def get_piece(self, token: int) -> bytes:
        length = lib.llama_token_to_piece(self._pointer, token, self._buffer, len(self._buffer), 0, True)
        return ctypes.string_at(self._buffer, max(length, 0))

    def get_token_flags(self, token: int) -> tuple[bool, bool]:
        """Return whether `token` is a control or unknown token, and whether it is a user-defined (added) token."""
        attributes = lib.llama_vocab_get_attr(self._pointer, token)
        is_control = attributes & (lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN)
        return bool(is_control), bool(attributes & lib.LLAMA_TOKEN_ATTR_USER_DEFINED)

    def tokenize(self, text: bytes, add_special: bool = False, parse_special: bool = False) -> list[int]:
        count = -(len(text) + 8)
        while count < 0:  # a negative result is the required buffer length
            ids = (lib.llama_token * -count)()
            count = lib.llama_tokenize(self._pointer, text, len(text), ids, len(ids), add_special, parse_special)
        return ids[:count]
