"""Trains the two test models, and records the logits that transformers gives for one step of each.

Dream is Qwen2 with attention in both directions. It predicts each token at the previous position ("shifted"),
where LLaDA and others predict it at its own position ("unshifted").
Run this in the environment of tests/models/references.py:

    python -m tests.diffusion.train shifted
    python -m tests.diffusion.train unshifted
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.diffusion import task
from tests.models.checkpoints import make_added_token, make_byte_tokenizer

STEP_COUNT, BATCH_SIZE = 5000, 48
SHAPE = {
    "vocab_size": 261,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": task.CONTEXT_LENGTH,
    "rope_theta": 100.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": task.BEGIN,
    "eos_token_id": task.END,
    "mask_token_id": task.MASK,
}
ARCHITECTURES = {"shifted": "DreamModel", "unshifted": "A2DQwen2LMHeadModel"}
TEMPLATE = "<begin>{{ (messages | selectattr('role', 'eq', 'user') | list)[-1].content }}<answer>"
TEMPLATE += "{% if messages[-1].role == 'assistant' %}{{ messages[-1].content }}{% endif %}"


def compute_logits(model, tokens):
    bidirectional_mask = torch.zeros(len(tokens), 1, tokens.shape[1], tokens.shape[1])
    return model(tokens, attention_mask=bidirectional_mask, use_cache=False).logits


def sample_batch(rng):
    """Return token rows that are padded to one length with end tokens, and a flag for each token to mask."""
    total, rows, masked = rng.choice([rng.randint(4, task.CONTEXT_LENGTH), rng.randint(11, 20)]), [], []
    while len(rows) < BATCH_SIZE:
        text = task.make_digits(rng, min(rng.randint(1, task.MAX_DIGITS + 1), task.MAX_DIGITS, total - 3))
        if not task.is_held_out(text):
            prompt, mask_probability = task.build_prompt(text), rng.uniform(0.1, 1.5)
            rows.append((prompt + task.encode_digits(text[::-1]) + [task.END] * total)[:total])
            masked.append([index >= len(prompt) and rng.random() < mask_probability for index in range(total)])
    return torch.tensor(rows), torch.tensor(masked)


def train_model(model, shifted, checkpoint, seconds):
    """Train for up to `seconds`, resuming from `checkpoint` if it exists. Returns whether the training is complete."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=STEP_COUNT, pct_start=0.1)
    parts, deadline = (model, optimizer, schedule), time.monotonic() + seconds
    if checkpoint.exists():
        for part, state in zip(parts, torch.load(checkpoint, weights_only=False), strict=True):
            part.load_state_dict(state)
    while (step := schedule.last_epoch) < STEP_COUNT and time.monotonic() < deadline:
        rows, masked = sample_batch(random.Random(step))
        logits = compute_logits(model, rows.masked_fill(masked, task.MASK)).roll(int(shifted), 1)
        loss = torch.nn.functional.cross_entropy(logits[masked], rows[masked])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    torch.save([part.state_dict() for part in parts], checkpoint)
    return step == STEP_COUNT


def export_model(model, kind):
    directory = Path(__file__).parent / kind
    directory.mkdir(exist_ok=True)
    save_file(model.half().state_dict(), directory / "model.safetensors")
    tokenizer = make_byte_tokenizer()
    names = enumerate(["<begin>", "<end>", "<answer>", "<mask>"], task.BEGIN)
    tokenizer["added_tokens"] = [make_added_token(index, name) for index, name in names]
    tokens = [*task.build_prompt("31415"), task.MASK, *task.encode_digits("1"), *[task.MASK] * 6]
    logits = compute_logits(model.float(), torch.tensor([tokens]))[0, :, [*task.encode_digits("0123456789"), task.END]]
    for name, content in {
        "config.json": {"architectures": [ARCHITECTURES[kind]], **SHAPE},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {"chat_template": TEMPLATE},
        "reference.json": {"tokens": tokens, "logits": [[round(x, 3) for x in row] for row in logits.tolist()]},
    }.items():
        (directory / name).write_text(json.dumps(content) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=ARCHITECTURES)
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long; the next run resumes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Qwen2ForCausalLM(Qwen2Config(**SHAPE))
    checkpoint = Path(tempfile.gettempdir(), f"tokenweir-{arguments.kind}.pt")
    if train_model(model, arguments.kind == "shifted", checkpoint, arguments.seconds):
        export_model(model, arguments.kind)
        checkpoint.unlink()


if __name__ == "__main__":
    main()
