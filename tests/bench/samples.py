"""`tokenweir transform` against transformers: `make bench ARGS="samples PYTHON_WITH_TRANSFORMERS"`."""

import argparse
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from tests import servers

TARGET_SPEEDUP, MAX_MEMORY_GROWTH = 3, 1.1
# The peer makes no labels, and its time excludes importing and loading. tokenweir's time includes all three.
PEER_SCRIPT = """
import itertools, json, sys, time
from transformers import AutoTokenizer
tokenizer, batch = AutoTokenizer.from_pretrained(sys.argv[1]), int(sys.argv[4])
started = time.perf_counter()
with open(sys.argv[2]) as source, open(sys.argv[3], "w") as target:
    while chats := [json.loads(line)["messages"] for line in itertools.islice(source, batch)]:
        for ids in tokenizer.apply_chat_template(chats, return_dict=False):
            target.write(json.dumps({"input_ids": ids}) + "\\n")
print(time.perf_counter() - started)
"""


def write_conversations(path, count):
    """Write `count` conversations of one to three exchanges, with sentences from Python's reference manual."""
    text = " ".join(" ".join(topics.values()).split())
    sentences = [sentence for sentence in re.split(r"(?<=\.) ", text) if 20 < len(sentence) < 200]
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            messages = [{"role": "system", "content": "You are a concise tutor."}] * (number % 2)
            for _ in range(rng.choice([1, 1, 2, 3])):
                messages.append({"role": "user", "content": f"Ticket {number}: {rng.choice(sentences)} Why?"})
                messages.append({"role": "assistant", "content": " ".join(rng.sample(sentences, rng.randint(1, 2)))})
            file.write(json.dumps({"messages": messages}) + "\n")


def run_transform(source, target, *extra_flags):
    """Return the elapsed seconds, and the peak resident MiB of all the command's processes together."""
    command = ["run.py", "transform", source, "-o", target, "--type", "conversation", "-p", servers.MODEL, *extra_flags]
    start_time, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *command], cwd=servers.ROOT) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children()]))
            time.sleep(0.1)
        assert process.wait() == 0
    return time.perf_counter() - start_time, peak / 2**20


def run_transformers(python, source, target, batch):
    return float(subprocess.check_output([python, "-c", PEER_SCRIPT, servers.MODEL, source, target, str(batch)]))


def assert_same_tokens(actual_path, expected_path):
    """Assert that both files have the same input_ids, and return the token count."""
    count = 0
    with actual_path.open() as actual_file, expected_path.open() as expected_file:
        for actual_line, expected_line in zip(actual_file, expected_file, strict=True):
            ids = json.loads(actual_line)["input_ids"]
            assert ids == json.loads(expected_line)["input_ids"]
            count += len(ids)
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of an environment that has transformers")
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--large", type=int, default=1_000_000, help="conversations in the run that checks memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source, actual_path, expected_path = (
            Path(directory, name) for name in ("in.jsonl", "actual.jsonl", "expected.jsonl")
        )
        write_conversations(source, 1)
        run_transform(source, actual_path)  # downloads the tokenizer
        write_conversations(source, options.count)
        seconds, memory = run_transform(source, actual_path)
        times = {"tokenweir": seconds, "tokenweir -t 1": run_transform(source, actual_path, "-t", "1")[0]}
        times["transformers, batches of 1,000"] = run_transformers(options.python, source, expected_path, 1000)
        times["transformers, loop"] = loop_seconds = run_transformers(options.python, source, expected_path, 1)
        token_count = assert_same_tokens(actual_path, expected_path)
        print(f"{options.count:,} conversations, {token_count:,} tokens, all equal to transformers'")
        for name, elapsed in times.items():
            print(f"{name:32}{elapsed:7.1f} s{loop_seconds / elapsed:6.1f}x", flush=True)
        write_conversations(source, options.large)
        large_seconds, large_memory = run_transform(source, os.devnull)
    print(f"peak memory: {memory:.0f} MiB; for {options.large:,}: {large_memory:.0f} MiB, in {large_seconds:.1f} s")
    sys.exit(loop_seconds < TARGET_SPEEDUP * seconds or large_memory > MAX_MEMORY_GROWTH * memory)


if __name__ == "__main__":
    main()
