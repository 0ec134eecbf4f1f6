"""Writes references.json: what transformers computes for the models that the tests convert.

It needs an environment of its own, since transformers pins an older tokenizers than the server does:

    python -m venv /tmp/references && /tmp/references/bin/pip install torch sentence-transformers
    /tmp/references/bin/python -m tests.models.references
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.models.checkpoints import GENERATORS, IDS, write_checkpoint

TEXT = "In 1969, three astronauts flew 384,400 km to the Moon. They didn't stay long: the café was closed.\n\nTHE END"
SENTENCES = [
    "The weather is lovely today.",
    "Où est la bibliothèque? 東京 is 9,700 km away!",
    "def unbelievably_long_name(x): return x**2",
    " ".join([TEXT] * 6),
]


def round_values(values):
    return [round(value, 4) for value in values.tolist()]


def compute_logits(source, ids):
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not loading_info["missing_keys"], loading_info
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def main():
    references = {"transformers": transformers.__version__, "text": TEXT, "sentences": SENTENCES}
    for name, config in GENERATORS.items():
        with tempfile.TemporaryDirectory() as directory:
            references[name] = round_values(
                compute_logits(write_checkpoint(Path(directory), config), IDS)[9::10, :4].ravel()
            )
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"):
        ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
        logprobs = compute_logits(name, ids).log_softmax(-1)
        references[name] = {"ids": ids, "logprobs": round_values(logprobs[range(len(ids) - 1), ids[1:]])}
    name = "sentence-transformers/all-MiniLM-L6-v2"
    references[name] = [round_values(vector) for vector in SentenceTransformer(name).encode(SENTENCES)]
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in references.items())
    Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
