"""Split a text at its token boundaries, so that the pieces concatenate to the original text."""

import codecs
import re
import unicodedata
from functools import lru_cache

from .tokenizer import Tokenizer

UNKNOWN_WORD_PATTERN = re.compile(r"\s*(?:[^\W\u3400-\u9fff]+|.)?")  # the text that one unknown token replaces


def split_text_by_tokens(tokenizer: Tokenizer, text: str, ids: list[int]) -> list[str]:
    """Return the substring of `text` for each of `ids`. A character that spans several tokens goes to the last one."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    pieces = [decode(tokenizer.pieces[token_id]) for token_id in ids]
    return pieces if "".join(pieces) == text else _align_pieces(tokenizer, text, pieces)


def _align_pieces(tokenizer: Tokenizer, text: str, pieces: list[str]) -> list[str]:
    """Map the pieces of a tokenizer that adds spaces, lowercases or strips accents to substrings of `text`."""
    aligned, offset = [], 0
    for piece in pieces:
        start = offset
        if text.startswith(piece, offset):
            offset += len(piece)
        elif piece in tokenizer.control_tokens and "unk" in piece.lower():
            match = UNKNOWN_WORD_PATTERN.match(text, offset)
            offset = match.end() if match else offset
        else:
            remaining_count = sum(map(_count_base_characters, piece))
            while remaining_count > 0 and offset < len(text):
                remaining_count -= _count_base_characters(text[offset])
                offset += 1
        aligned.append(text[start:offset])
    if aligned:
        aligned[-1] += text[offset:]
    return aligned


@lru_cache(4096)
def _count_base_characters(character: str) -> int:
    """Count the code points of the NFD form that survive normalization: not accents, controls or whitespace."""
    categories = map(unicodedata.category, unicodedata.normalize("NFD", character))
    return sum(category not in ("Mn", "Cc", "Cf") and category[0] != "Z" for category in categories)
