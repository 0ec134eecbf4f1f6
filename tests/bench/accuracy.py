"""Mean KL divergence from the F16 model on prose, with the ggml kernels and with the custom kernels."""

import argparse

import numpy as np

from server.backend.batch import ScheduledChunk
from tests.models.loaded import load_vocabulary
from tests.servers import MODEL

from . import peer
from .loads import PromptGenerator
from .steps import open_context

PASSAGE_TOKENS = 256


def compute_logprobs(model, kernels, passages):
    context = open_context(model, kernels, kv_cache_tokens=512, max_sequences=1, max_logit_rows=PASSAGE_TOKENS)
    for tokens in passages:
        context.decode([ScheduledChunk(0, 0, tokens, PASSAGE_TOKENS)])
        logits = context.get_logits(PASSAGE_TOKENS)
        shifted = logits - logits.max(axis=1, keepdims=True)
        yield shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        context.truncate_sequence(0, 0)
    context.close()


def compute_mean_kl(expected, actual):
    return np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in zip(expected, actual, strict=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub id of safetensors")
    parser.add_argument("--types", nargs="+", default=["q8_0", "q4_k_m", "q4_0", "q5_0", "iq4_nl"])
    parser.add_argument("--passages", type=int, default=16)
    options = parser.parse_args()
    f16_model, generator = peer.resolve_gguf(f"{options.model}:f16"), PromptGenerator("accuracy")
    with load_vocabulary(f16_model) as vocabulary:
        passages = [
            vocabulary.tokenize(generator.generate_prose(2 * PASSAGE_TOKENS).encode())[:PASSAGE_TOKENS]
            for _ in range(options.passages)
        ]
    expected = list(compute_logprobs(f16_model, "stock", passages))
    print("| type | ggml | custom | ratio |")
    for weight_type in options.types:
        model = peer.resolve_gguf(f"{options.model}:{weight_type}")
        ggml_kl, custom_kl = (
            compute_mean_kl(expected, compute_logprobs(model, kernels, passages)) for kernels in ("stock", "auto")
        )
        print(f"| {weight_type.upper()} | {ggml_kl:.5f} | {custom_kl:.5f} | {custom_kl / ggml_kl:.3f} |", flush=True)
