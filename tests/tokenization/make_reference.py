"""Writes reference.json. Run from the project's root, in an environment that has transformers:

python -m tests.tokenization.make_reference PATH/TO/llama.cpp/models/templates
"""

import json
import sys
import zlib
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from tests.tokenization.samples import CONVERSATIONS, FIXED_DATE, TEXTS, TOKENIZERS


def compute_checksum(tokenizer, source, messages, **options):
    options["add_generation_prompt"] = "continue_final_message" not in options
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=FIXED_DATE + source, tokenize=False, **options)
    except Exception:
        return None
    return zlib.crc32(text.encode())


def encode_texts(name):
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.no_padding()
    return [tokenizer.encode(text).ids for text in TEXTS]


smol = AutoTokenizer.from_pretrained(TOKENIZERS["byte-level"])
reference = {f"ids {kind}": encode_texts(name) for kind, name in TOKENIZERS.items()}
turns = CONVERSATIONS["turns"]["messages"]
reference["chat ids"] = smol.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
    reference[path.stem] = [compute_checksum(smol, path.read_text(), **options) for options in CONVERSATIONS.values()]
lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items())
Path(__file__).with_name("reference.json").write_text(f"{{\n{lines}\n}}\n")
