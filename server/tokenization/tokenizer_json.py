"""The tokenizer.json of a Hugging Face model directory, implemented by the tokenizers library."""

import re
from functools import cached_property
from pathlib import Path

import tokenizers

from ..models.hf_config import read_chat_templates, read_sampling_defaults, read_tokenizer_config
from .tokenizer import SPECIAL_TOKEN_NAMES, TURN_MARKER_PATTERN, Tokenizer

# Byte-level vocabularies write each unprintable byte as a character from U+0100 up.
UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
CHARACTER_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(UNPRINTABLE_BYTES)}
BYTE_TOKEN_PATTERN = re.compile("<0x([0-9A-F]{2})>")


class JsonTokenizer(Tokenizer):
    def __init__(self, directory: str) -> None:
        tokenizers.set_max_threads(1)  # the engine uses the other cores
        self._directory = Path(directory)
        source = self._load_source()
        self._compiled = source.compile()
        added = self._compiled.added_tokens
        self._unflagged_markers = [
            token for token in added.values() if not token.special and TURN_MARKER_PATTERN.fullmatch(token.content)
        ]
        self._decoder_json = source.decoder.__getstate__().decode() if source.decoder else ""
        # The WordPiece decoder also removes spaces around punctuation.
        self.decodes_by_concatenation = '"WordPiece"' not in self._decoder_json
        self._prepends_space_once = getattr(source.piece_normalizer, "prepend", None) == "first"
        self._added_text = {token_id: token.content for token_id, token in added.items()}
        self.size = max(self._compiled.get_vocab_size(), max(added, default=0) + 1)
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.control_tokens = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or token in self._unflagged_markers
        }

        config = read_tokenizer_config(self._directory)
        self.special_tokens = {name: config[name] for name in SPECIAL_TOKEN_NAMES if config.get(name)}
        templates = read_chat_templates(self._directory, config)
        self.templates = {name: templates[name] for name in ("default", "tool_use") if name in templates}
        self.sampling_defaults = read_sampling_defaults(self._directory)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_plain(self, text: str, is_text_start: bool = True) -> list[int]:
        compiled = self._compiled
        if self._prepends_space_once and not is_text_start:
            compiled = self._plain_after_control
        elif self._unflagged_markers:
            compiled = self._plain_at_start
        return compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if self.decodes_by_concatenation:
            return super().decode(ids, skip_special_tokens)
        skipped_ids = self.control_ids if skip_special_tokens else ()
        return self._compiled.decode(
            [token_id for token_id in ids if token_id not in skipped_ids], skip_special_tokens=False
        )

    def get_piece(self, token: int) -> bytes:
        if token in self._added_text:
            return self._added_text[token].encode()
        text = self._compiled.id_to_token(token) or ""
        if '"ByteLevel"' in self._decoder_json:
            return text.translate(CHARACTER_TO_BYTE).encode("latin-1", "replace")
        if '"WordPiece"' in self._decoder_json:
            return (text[2:] if text.startswith("##") else " " + text).encode()
        byte = BYTE_TOKEN_PATTERN.fullmatch(text)
        return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()

    # Few requests contain control-token text, so these two variants are compiled on first use.

    @cached_property
    def _plain_at_start(self) -> tokenizers.CompiledTokenizer:
        return self._load_with_markers_flagged().compile()

    @cached_property
    def _plain_after_control(self) -> tokenizers.CompiledTokenizer:
        source = self._load_with_markers_flagged()
        assert isinstance(source.piece_normalizer, tokenizers.piece_normalizers.Metaspace)
        source.piece_normalizer.prepend = "never"
        return source.compile()

    def _load_with_markers_flagged(self) -> tokenizers.Tokenizer:
        source = self._load_source()
        source.add_special_tokens([token.content for token in self._unflagged_markers])
        return source

    def _load_source(self) -> tokenizers.Tokenizer:
        source = tokenizers.Tokenizer.from_str((self._directory / "tokenizer.json").read_text("utf-8-sig"))
        source.padding = source.truncation = None  # settings saved during training
        return source
