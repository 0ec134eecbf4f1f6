"""The throughput of each protocol adapter beside chat completions: 16 streams of the same greedy completions."""

import argparse
import itertools
import re
import statistics

import orjson
import uvloop

from tests.servers import MODEL

from . import loads, peer
from .client import open_stream, run_closed_loop

CLIENT_COUNT, REQUEST_COUNT, MAX_TOKENS = 16, 16, 96
# For each route: the field that holds the messages, the other fields, and the field that counts generated tokens.
PROTOCOLS = {
    "/v1/chat/completions": (
        "messages",
        {"temperature": 0, "max_tokens": MAX_TOKENS, "stream_options": {"include_usage": True}},
        "completion_tokens",
    ),
    "/v1/responses": ("input", {"temperature": 0, "max_output_tokens": MAX_TOKENS}, "output_tokens"),
    "/v1/messages": ("messages", {"temperature": 0, "max_tokens": MAX_TOKENS}, "output_tokens"),
    "/api/chat": ("messages", {"options": {"temperature": 0, "num_predict": MAX_TOKENS}}, "eval_count"),
}


async def count_generated_tokens(port, path, question):
    messages_field, fields, count_field = PROTOCOLS[path]
    body = {messages_field: [loads.make_user_message(question)], "stream": True, **fields}
    async with open_stream(port, path, orjson.dumps(body)) as collector:
        await collector.ended.wait()
    assert collector.data.startswith(b"HTTP/1.1 200"), collector.data
    return int(re.findall(rf'"{count_field}":(\d+)'.encode(), collector.data)[-1])


def measure_throughput(port, path, questions):
    return uvloop.run(run_closed_loop(CLIENT_COUNT, [count_generated_tokens(port, path, each) for each in questions]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8)
    run_count, paths = parser.parse_args().runs, list(PROTOCOLS)
    questions = list(itertools.islice(loads.PromptGenerator(0).questions, REQUEST_COUNT))
    scores = {path: [] for path in paths}
    with peer.start_tokenweir(MODEL) as server:
        measure_throughput(server.port, paths[0], questions)  # fills the prefix cache, which all routes then share
        for run, index in itertools.product(range(run_count), range(len(paths))):
            path = paths[(run + index) % len(paths)]
            scores[path].append(measure_throughput(server.port, path, questions))
    print("| route | tokens/s | ratio |\n|---|---|---|")
    for path, path_scores in scores.items():
        ratio = statistics.median(score / first for score, first in zip(path_scores, scores[paths[0]], strict=True))
        print(f"| `{path}` | {statistics.median(path_scores):.0f} | {ratio:.3f} |")
