"""The tokenizer of a GGUF file, implemented by llama.cpp."""

import ctypes
import os
import re
from itertools import pairwise

import llama_cpp as llama

from ..backend.llama_vocab import LlamaVocabulary
from .tokenizer import TURN_MARKER_PATTERN, Tokenizer

SAMPLING_KEYS = {  # general.sampling.* key -> request field
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
MAX_CONTROL_TOKENS_PER_CALL = 256  # llama.cpp's time is quadratic in the number of control tokens in a text


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _discard_log(level: int, text: bytes, data: object) -> None:
    """Discard llama.cpp's log: the engine loads the same file and reports its errors."""


class GgufTokenizer(Tokenizer):
    def __init__(self, path: str) -> None:
        llama.llama_log_set(_discard_log, ctypes.c_void_p())
        params = llama.llama_model_default_params()
        params.vocab_only = True
        model = llama.llama_model_load_from_file(os.fsencode(path), params)
        vocab = llama.llama_model_get_vocab(model) if model else None
        if not model or not vocab or llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise ValueError("llama.cpp cannot read a vocabulary from the GGUF file")
        self._model, self._vocab, self.vocabulary = model, vocab, LlamaVocabulary(vocab)
        self._buffer = ctypes.create_string_buffer(1 << 16)
        self.size = self.vocabulary.size

        self.control_tokens, self.added_tokens, unflagged = {}, {}, []
        for token in range(self.size):
            is_control, is_added = self.vocabulary.get_token_flags(token)
            if (is_control or is_added) and (text := self._get_token_text(token)):
                self.added_tokens[text] = token
                if is_control or TURN_MARKER_PATTERN.fullmatch(text):
                    self.control_tokens[text] = token
                    if not is_control:
                        unflagged.append(text)
        # llama.cpp matches unflagged markers even without parse_special, so encode_plain splits each after its "<".
        split_points = (f"(?<=<)(?={re.escape(text[1:])})" for text in unflagged)
        self._unflagged_split_pattern = re.compile("|".join(split_points) or "(?!)")

        ids = {
            "bos_token": llama.llama_vocab_bos(vocab),
            "eos_token": llama.llama_vocab_eos(vocab),
            "sep_token": llama.llama_vocab_sep(vocab),
            "pad_token": llama.llama_vocab_pad(vocab),
        }
        self.special_tokens = {
            name: self._get_token_text(token) for name, token in ids.items() if 0 <= token < self.size
        }
        templates = {"default": None, "tool_use": b"tool_use"}
        sources = {name: llama.llama_model_chat_template(model, key) for name, key in templates.items()}
        self.templates = {name: source.decode(errors="replace") for name, source in sources.items() if source}
        values = {name: self._read_metadata(f"general.sampling.{key}") for key, name in SAMPLING_KEYS.items()}
        self.sampling_defaults = {
            name: int(text) if name == "top_k" else float(text) for name, text in values.items() if text
        }

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if add_special_tokens:
            return self._tokenize(text, add_special=True, parse_special=True)
        starts = [match.start() for match in self.control_pattern.finditer(text)]
        split_offsets = [0, *starts[MAX_CONTROL_TOKENS_PER_CALL::MAX_CONTROL_TOKENS_PER_CALL], len(text)]
        return [
            token
            for start, end in pairwise(split_offsets)
            for token in self._tokenize(text[start:end], parse_special=True)
        ]

    def encode_plain(self, text: str, is_text_start: bool = True) -> list[int]:
        return [token for part in self._unflagged_split_pattern.split(text) for token in self._tokenize(part)]

    def get_piece(self, token: int) -> bytes:
        return self.vocabulary.get_piece(token)

    def _tokenize(self, text: str, add_special: bool = False, parse_special: bool = False) -> list[int]:
        return self.vocabulary.tokenize(text.encode(), add_special, parse_special)

    def _get_token_text(self, token: int) -> str:
        return str(llama.llama_vocab_get_text(self._vocab, token), errors="replace")

    def _read_metadata(self, key: str) -> bytes:
        length = llama.llama_model_meta_val_str(self._model, key.encode(), self._buffer, len(self._buffer))
        return self._buffer.value if length > 0 else b""
