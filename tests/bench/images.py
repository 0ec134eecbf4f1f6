"""Times a question about an image, its follow-up, and the longest gap that encoding an image causes in a stream.

`make bench ARGS="images [WIDTH HEIGHT]"`. Both servers get the same model and projector files.
"""

import itertools
import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from server.models.resolver import resolve_model
from tests.bench import peer
from tests.multimodal.make_reference import MODEL, QUESTION
from tests.multimodal.media_inputs import draw_shape, make_image_part, make_user_message

ROUTE = "/v1/chat/completions"


def time_chat(server, messages):
    start_time = time.perf_counter()
    response = json.loads(server.request(ROUTE, {"messages": messages, "max_tokens": 8, "temperature": 0}))
    return (
        time.perf_counter() - start_time,
        response["usage"]["prompt_tokens"],
        response["choices"][0]["message"]["content"],
    )


def measure_max_stream_gap(server, messages):
    body = {
        "messages": [make_user_message("Tell a story.")],
        "max_tokens": 2000,
        "ignore_eos": True,
        "stream": True,
        "seed": 1,
    }
    request = urllib.request.Request(
        server.url + ROUTE, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=600) as stream, ThreadPoolExecutor(1) as executor:
        events = (time.perf_counter() for line in stream if line.startswith(b"data: "))
        times = list(itertools.islice(events, 4))[-1:]
        image_request = executor.submit(time_chat, server, messages)
        for arrival_time in events:
            times.append(arrival_time)
            if image_request.done():
                break
    return max(after - before for before, after in itertools.pairwise(times))


def main():
    size, model = tuple(map(int, sys.argv[1:])) or (800, 200), resolve_model(MODEL)
    files = model.shards[0], "--mmproj", model.projector_path
    server_factories = {
        "tokenweir": lambda: peer.start_tokenweir(*files),
        "llama-server": lambda: peer.start_llama_server(*files),
        "tokenweir --kernels stock": lambda: peer.start_tokenweir(*files, "--kernels", "stock"),
    }
    for name, start_server in server_factories.items():
        with start_server() as server:
            image_message = make_user_message(make_image_part(draw_shape("green", "square", size)), QUESTION)
            seconds, tokens, text = time_chat(server, [image_message])
            follow_up_seconds, _, _ = time_chat(
                server, [image_message, {"role": "assistant", "content": text}, make_user_message("What shape is it?")]
            )
            max_gap = measure_max_stream_gap(
                server, [make_user_message(make_image_part(draw_shape("blue", "square", size)), QUESTION)]
            )
        print(f"{name}: {seconds:.1f} s for {tokens} tokens, {text!r}", end="; ")
        print(f"follow-up {follow_up_seconds:.2f} s; longest gap {max_gap:.2f} s", flush=True)


if __name__ == "__main__":
    main()
