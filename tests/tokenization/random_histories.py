"""Seeded random histories, in which each text is a unique word."""

import json
import re
from itertools import count

from tests.tokenization.samples import make_tool

TOOLS = [make_tool(name, "Any", text={"type": "string", "description": "Any"}) for name in ("save", "load")]
KINDS = ["system", "developer", "user", "user", "user", "assistant", "assistant", "calls", "calls", "calls", "orphan"]


def find_words(value):
    """Return the words that must reach the model. Reasoning has none, because templates drop it from earlier turns."""
    return re.findall(r"WORD\d+X", str(value))


def build_random_history(rng):
    words = (f"WORD{index}X" for index in count())
    messages = []
    for kind in rng.choices(KINDS, k=rng.randint(1, 6)):
        if kind == "calls":
            messages += build_tool_turn(rng, words)
        elif kind == "orphan":
            messages.append({"role": "tool", "content": next(words), "tool_call_id": rng.choice([None, "absent"])})
        else:
            messages.append({"role": kind, "content": next(words) if rng.random() < 0.9 else ""})
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.3:
            message[rng.choice(["reasoning", "reasoning_content"])] = "Some reasoning."
    return messages


def build_tool_turn(rng, words):
    """Return a message with calls, and their results: in any order, some missing, with or without ids and names."""
    has_ids, has_names = rng.random() < 0.7, rng.random() < 0.5
    calls, results = [], []
    for _ in range(rng.choice([1, 1, 2, 3])):
        name, call_id = rng.choice(["save", "load"]), f"call_{rng.getrandbits(32)}" if has_ids else None
        arguments = json.dumps({"text": next(words)})
        is_truncated = rng.random() < 0.05
        calls.append(
            {"id": call_id, "function": {"name": name, "arguments": arguments[:-2] if is_truncated else arguments}}
        )
        if rng.random() < 0.9:
            result = {"role": "tool", "content": next(words) if rng.random() < 0.9 else None}
            results.append({**result, "tool_call_id": call_id, "name": name if has_names else None})
    if rng.random() < 0.1:
        results.append({"role": "system", "content": next(words)})
    rng.shuffle(results)
    return [{"role": "assistant", "content": rng.choice([None, next(words)]), "tool_calls": calls}, *results]
