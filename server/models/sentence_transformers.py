"""The input length at which sentence-transformers truncates, which a converted GGUF file does not record."""

from pathlib import Path

from .hf_config import read_json

# Not in CONFIG_PATTERNS: those files are part of a conversion's cache key, and this one does not affect its output.
SENTENCE_CONFIG = "sentence_bert_config.json"
MAX_LENGTH = 1 << 31  # transformers writes 1e30 for a tokenizer with no limit


def read_max_seq_length(directory: Path) -> int | None:
    """Return None if `directory` is not a sentence-transformers model, or declares no limit."""
    if not any((directory / name).exists() for name in (SENTENCE_CONFIG, "modules.json")):
        return None
    for name, key in ((SENTENCE_CONFIG, "max_seq_length"), ("tokenizer_config.json", "model_max_length")):
        length = read_json(directory / name).get(key)
        if isinstance(length, int) and 0 < length < MAX_LENGTH:
            return length
    return None
