"""Read tokenizer.json, or build its equivalent from vocab.json and merges.txt, which is all that Dream ships."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import StartupError
from ..hf_config import JsonObject, read_json
from ..model_selection import BPE_FILES
from .vocabulary import QWEN2_SPLIT

QWEN2_TOKENIZER_CLASSES = ("DreamTokenizer", "Qwen2Tokenizer")


def read_tokenizer(directory: Path, files: Sequence[str]) -> JsonObject:
    """Return the contents of tokenizer.json. For a Qwen2 tokenizer without one, build the parts that are converted."""
    if "tokenizer.json" in files:
        return dict(read_json(directory / "tokenizer.json"))
    config = read_json(directory / "tokenizer_config.json")
    if config.get("tokenizer_class") not in QWEN2_TOKENIZER_CLASSES or not set(BPE_FILES) <= set(files):
        raise StartupError("it has no tokenizer.json. AutoTokenizer.save_pretrained in transformers writes one.")
    lines = (directory / "merges.txt").read_text("utf-8-sig").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version:")]
    pre_tokenizers = [
        {"type": "Split", "pattern": {"Regex": QWEN2_SPLIT}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]
    return {
        "added_tokens": [
            token | {"id": int(token_id)} for token_id, token in config.get("added_tokens_decoder", {}).items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "model": {"type": "BPE", "vocab": read_json(directory / "vocab.json"), "merges": merges},
    }
