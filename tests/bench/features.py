"""Times each feature through HTTP at a small size, the usual size and ten times that, against llama-server."""

import argparse
import asyncio
import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import orjson
import uvloop

from tests.archive import get_llama_cpp_source
from tests.servers import MODEL

from . import peer
from .client import SAMPLING, measure_max_stream_gap, send_chat
from .loads import PromptGenerator, make_user_message
from .services import time_request_ms

COMPLETION_TOKENS = 20  # in rows that vary another size
COMPLETION_SIZES = (2, 20, 200)
FILE_SIZES = (1_000, 100_000, 1_000_000)
TOKEN_IDS = range(100, 49_000)
CHAT_PATH = "/v1/chat/completions"


def build_settings(directory):
    """Return llama-server's and tokenweir's flags by setting. llama-server is fastest with -np at the client count."""
    # The model's own template ignores tools.
    template = get_llama_cpp_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    return {
        "one": (["-np", 1, "--path", directory], ["-w", directory]),
        "two": (["-np", 2], []),
        "sixteen": (["-np", 16, "-kvu"], []),
        "many": (["-np", 256, "-kvu", "-c", 16384], ["--batch", 256, "--tokens", 16384]),
        "tools": (["-np", 1, "--chat-template-file", template], ["--chat-template", template]),
        "full": (["-np", 1], ["--batch", 1, "--queue", 0]),
    }


def time_call_ms(action, *arguments):
    start_time = time.perf_counter()
    action(*arguments)
    return 1e3 * (time.perf_counter() - start_time)


async def generate_exactly(server, messages, tokens, **fields):
    """Generate exactly `tokens` tokens, so that the two servers' times are comparable."""
    unconstrained = not fields.keys() & {"response_format", "tools"}
    completion = await send_chat(server.port, messages, tokens, ignore_eos=unconstrained, seed=1, **fields)
    assert completion.token_count == tokens, completion
    return completion


def time_chat_ms(server, messages, tokens=COMPLETION_TOKENS, **fields):
    return time_call_ms(uvloop.run, generate_exactly(server, messages, tokens, **fields))


def make_chat_benchmark(fields):
    return lambda server, size, generator: time_chat_ms(server, [generator.make_question()], **fields(size, generator))


def make_post_benchmark(path, build_body, build_peer_body=None):
    return lambda server, size, generator: time_request_ms(
        server, path, (build_body if server.is_tokenweir else build_peer_body)(size, generator)
    )


def make_history(turn_count):
    """Return turns of 20 tokens. They depend only on `turn_count`, so one row can warm the prefix cache for another."""
    generator = PromptGenerator(turn_count)
    return [
        {"role": role, "content": generator.generate_prose(14)} for role in ("user", "assistant") * (turn_count // 2)
    ]


def time_prefill(server, tokens, generator):
    return time_chat_ms(server, [*make_history(tokens // 20), generator.make_question()], 1)


def time_next_turn(server, turn_count, generator):
    time_prefill(server, 20 * turn_count, generator)
    return time_chat_ms(server, [*make_history(turn_count), generator.make_question()])


def time_generate(server, tokens, generator):
    body = {"prompt": generator.generate_prose(16), "max_tokens": tokens, "ignore_eos": True, "seed": 1, **SAMPLING}
    return time_request_ms(
        server, *(("/generate", body | {"raw": True}) if server.is_tokenweir else ("/completion", body))
    )


def time_concurrent_chats(server, client_count, generator, tokens=8):
    async def run_chats():  # each has its own system prompt, so that there is no prefix to share
        chats = (
            [{"role": "system", "content": str(n)}, make_user_message(generator.generate_prose(4))]
            for n in range(client_count)
        )
        await asyncio.gather(*(generate_exactly(server, messages, tokens) for messages in chats))

    return time_call_ms(uvloop.run, run_chats())


def time_with_busy_core(server, client_count, generator):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            return time_concurrent_chats(server, client_count, generator, 100)
        finally:
            busy_process.kill()


def time_choices(server, n, generator):
    return time_request_ms(
        server, CHAT_PATH, {"messages": [generator.make_question()], "n": n, "max_tokens": 8, "ignore_eos": True}
    )


def make_record_schema(field_count, generator, required):
    names = [
        f"{word}_{n}"
        for n, word in enumerate(filter(str.isalpha, generator.generate_prose(3 * field_count + 20).split()))
    ]
    properties = {name: {"type": ("string", "integer", "boolean")[n % 3]} for n, name in enumerate(names[:field_count])}
    required_names = list(properties) if required else []
    return {"type": "object", "properties": properties, "required": required_names, "additionalProperties": False}


def make_schema_fields(field_count, generator, required=True):
    array_schema = {
        "type": "array",
        "items": make_record_schema(field_count, generator, required),
        "minItems": COMPLETION_TOKENS,
    }
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "records", "schema": array_schema}}}


def time_cached_schema(server, field_count, generator):
    schema_fields = make_schema_fields(field_count, generator, required=False)
    time_chat_ms(server, [generator.make_question()], **schema_fields)
    return time_chat_ms(server, [generator.make_question()], **schema_fields)


def time_tool_call(server, count, generator):
    tool_generator = PromptGenerator(count)
    functions = [
        {"name": f"tool_{n}", "parameters": make_record_schema(3, tool_generator, required=True)} for n in range(count)
    ]
    fields = {"tools": [{"type": "function", "function": item} for item in functions], "tool_choice": "required"}
    # With fewer tokens, the grammar would force all of them.
    time_chat_ms(server, [generator.make_question()], 2 * COMPLETION_TOKENS, **fields)
    return time_chat_ms(server, [generator.make_question()], 2 * COMPLETION_TOKENS, **fields)


def measure_stream_gap_ms(server, generator, action):
    return 1e3 * uvloop.run(
        measure_max_stream_gap(server.port, [[generator.make_question()]], lambda: asyncio.to_thread(action))
    )


def assert_rejected(status, server, path, body):
    try:
        server.request(path, body)
    except urllib.error.HTTPError as error:
        with error:
            assert error.code == status, error.read()
    else:
        raise AssertionError("the request was accepted")


def measure_gap_during_schema(server, field_count, generator):
    return measure_stream_gap_ms(
        server,
        generator,
        lambda: time_chat_ms(server, [generator.make_question()], **make_schema_fields(field_count, generator)),
    )


def measure_gap_during_large_body(server, messages, generator):
    body = orjson.dumps({"messages": [make_user_message("a")] * messages})
    return measure_stream_gap_ms(server, generator, lambda: assert_rejected(400, server, CHAT_PATH, body))


def time_tokenize_chat(server, turn_count, generator):
    def render_and_tokenize(body):
        server.request("/tokenize", {"content": orjson.loads(server.request("/apply-template", body))["prompt"]})

    body = orjson.dumps({"messages": [*make_history(turn_count), generator.make_question()]})
    return (
        time_call_ms(server.request, "/tokenize", body)
        if server.is_tokenweir
        else time_call_ms(render_and_tokenize, body)
    )


def time_static_file(server, size, _):
    return statistics.median(time_call_ms(server.request, f"/{size}.bin") for _ in range(50))


def time_rejection(server, size, generator):
    body, times = orjson.dumps({"prompt": generator.generate_prose(size)[:size]}), []
    measure_stream_gap_ms(
        server,
        generator,
        lambda: times.extend(time_call_ms(assert_rejected, 503, server, "/generate", body) for _ in range(20)),
    )
    return statistics.median(times)


def make_ids_builder(name):
    return lambda size, generator: {name: generator.random.choices(TOKEN_IDS, k=size)}


def make_pieces_builder(text, flag):
    return lambda size, generator: {text: generator.generate_prose(size), flag: True}


def build_scoring_body(tokens, generator):
    return {"prompt": generator.generate_prose(tokens), "echo": True, "logprobs": 5, "max_tokens": 0}


def build_transform_body(count, generator):
    conversations = [
        [
            make_user_message(generator.generate_prose(30)),
            {"role": "assistant", "content": generator.generate_prose(100)},
        ]
        for _ in range(count)
    ]
    return {"type": "conversation", "records": [{"messages": item} for item in conversations]}


class Row(NamedTuple):
    size_unit: str
    sizes: tuple[int, ...]
    measure: Callable  # (server, size, generator) -> milliseconds
    setting: str = "one"
    has_peer: bool = True
    max_runs: int = 5  # a size is repeated for at most one second


PENALTIES = {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
ROWS = {
    "generate": Row("output tokens, not streamed", COMPLETION_SIZES, time_generate),
    "penalties": Row("output tokens", COMPLETION_SIZES, make_chat_benchmark(lambda n, _: {"tokens": n, **PENALTIES})),
    "top_k_off": Row(
        "output tokens", COMPLETION_SIZES, make_chat_benchmark(lambda n, _: {"tokens": n, "top_k": 0, "min_p": 0})
    ),
    "logprobs": Row(
        "top_logprobs", (1, 2, 20), make_chat_benchmark(lambda n, _: {"logprobs": True, "top_logprobs": n})
    ),
    "logit_bias": Row(
        "ids",
        (3, 300, 3000),
        make_chat_benchmark(
            lambda n, generator: {"logit_bias": {str(i): -1 for i in generator.random.sample(TOKEN_IDS, n)}}
        ),
    ),
    "stop": Row(
        "strings",
        (1, 6, 64),
        make_chat_benchmark(lambda n, generator: {"stop": [f"{generator.generate_prose(8)}#" for _ in range(n)]}),
    ),
    "schema": Row("required fields, first use", (2, 20, 200), make_chat_benchmark(make_schema_fields)),
    "optional": Row(
        "optional fields, first use",
        (2, 20, 200),
        make_chat_benchmark(functools.partial(make_schema_fields, required=False)),
    ),
    "optional_again": Row("optional fields, used before", (2, 20, 200), time_cached_schema),
    "detokenize": Row(
        "ids",
        (10, 1000, 10_000),
        make_post_benchmark("/detokenize", make_ids_builder("ids"), make_ids_builder("tokens")),
    ),
    "pieces": Row(
        "tokens",
        (10, 1000, 10_000),
        make_post_benchmark(
            "/tokenize", make_pieces_builder("text", "pieces"), make_pieces_builder("content", "with_pieces")
        ),
    ),
    "tokenize_chat": Row("turns", (2, 20, 200), time_tokenize_chat),
    "transform": Row(
        "records", (1, 100, 1000), make_post_benchmark("/transform", build_transform_body), has_peer=False
    ),
    "static": Row("bytes", FILE_SIZES, time_static_file),
    "prompt_logprobs": Row(
        "tokens", (10, 100, 1000), make_post_benchmark("/v1/completions", build_scoring_body), has_peer=False
    ),
    "prompt": Row("tokens", (40, 400, 4000), time_prefill, max_runs=1),
    "next_turn": Row("cached turns", (2, 20, 200), time_next_turn),
    "beside_schema": Row("fields; a stream's longest gap", (2, 20, 200), measure_gap_during_schema, "two", max_runs=1),
    "beside_body": Row(
        "messages; a stream's longest gap", (2700, 27_000, 270_000), measure_gap_during_large_body, "two", False, 1
    ),
    "beside_busy": Row(
        "clients, 100 tokens each; another process fills a core", (1, 4, 16), time_with_busy_core, "sixteen"
    ),
    "tools": Row("tools, cached; a call is required", (1, 2, 20), time_tool_call, "tools"),
    "n": Row("choices of 8 tokens", (2, 12, 128), time_choices, "many"),
    "batch": Row("clients, 8 tokens each", (2, 25, 256), time_concurrent_chats, "many"),
    "rejection": Row("bytes; a 503", (100, 10_000, 100_000), time_rejection, "full", False, 1),
}


def measure_cell(name, size, servers):
    row, runs, deadline = ROWS[name], [], time.perf_counter() + 1
    while len(runs) < row.max_runs and time.perf_counter() < deadline:
        runs.append([row.measure(server, size, PromptGenerator(f"{name} {size} {len(runs)}")) for server in servers])
    medians = (statistics.median(times) for times in zip(*runs, strict=True))
    return " / ".join(f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f}" for value in medians)


def compare_servers(names, peer_flags, tokenweir_flags):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(peer.start_tokenweir(MODEL, "--tokens", 8192, *tokenweir_flags))]
        if any(ROWS[name].has_peer for name in names):
            servers += [
                stack.enter_context(
                    peer.start_llama_server(peer.resolve_gguf(MODEL), "-c", 8192, "-fa", "on", *peer_flags)
                )
            ]
        for server in servers:
            time_chat_ms(server, [make_user_message("Hello.")], 4)
        for name in names:
            row = ROWS[name]
            cells = [measure_cell(name, size, servers[: 1 + row.has_peer]) for size in row.sizes]
            sizes = "; ".join(f"{size:,}" for size in row.sizes)
            print(f"| `{name}` | {sizes} {row.size_unit} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    selected_rows = parser.parse_args().rows
    print("Milliseconds, tokenweir / llama-server.\n\n| row | sizes | small | usual | ten times |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for size in FILE_SIZES:
            Path(directory, f"{size}.bin").write_bytes(PromptGenerator(size).random.randbytes(size))
        for setting, flags in build_settings(directory).items():
            if names := [name for name, row in ROWS.items() if name in selected_rows and row.setting == setting]:
                compare_servers(names, *flags)
