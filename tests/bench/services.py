"""Compares everything but generation with llama-server: start-up, memory, /health, /tokenize and embeddings."""

import re
import statistics
import subprocess
import time

import orjson
import uvloop

from tests.servers import MODEL

from . import loads, peer

KV_CACHE_TOKENS = 8192
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def print_row(label, peer_value, value):
    print(f"| {label} | {peer_value:,.4g} | {value:,.4g} | {value / peer_value:.2f} |", flush=True)


def measure_alternating(measure, servers, run_count=3):
    """Return the median of `measure(server, run)` for each of `servers`, which alternate within each run."""
    results = [[measure(server, run) for server in servers] for run in range(run_count)]
    return map(statistics.median, zip(*results, strict=True))


def time_request_ms(server, path, body):
    time.sleep(0.1)  # the previous server's threads spin for a while
    data, start_time = orjson.dumps(body), time.perf_counter()
    server.request(path, data)
    return 1e3 * (time.perf_counter() - start_time)


def measure_health_rate(server, _):
    command = ["wrk", "-t1", "-c64", "-d3s", f"{server.url}/health"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]) / 1000


def compare_chat_servers(model):
    batched = ["-np", 16, "-kvu", "-c", KV_CACHE_TOKENS, "-fa", "on"]
    with (
        peer.start_llama_server(model, *batched) as llama_server,
        peer.start_tokenweir(MODEL, "--tokens", KV_CACHE_TOKENS) as tokenweir,
    ):
        servers = llama_server, tokenweir
        print_row("ready to serve, s", llama_server.ready_seconds, tokenweir.ready_seconds)
        print_row("idle memory, MB", llama_server.get_memory_mb(), tokenweir.get_memory_mb())
        for server in servers:
            uvloop.run(loads.run_load("decode-16", server.port, 0))
        print_row(
            "memory after `decode-16`, MB", peer_memory_mb := llama_server.get_memory_mb(), tokenweir.get_memory_mb()
        )
        print_row("`/health`, thousands a second", *measure_alternating(measure_health_rate, servers))
        for size in (100, 10_000, 1_000_000):
            texts = [loads.PromptGenerator(run).generate_prose(size)[:size] for run in range(5)]

            def time_tokenize(server, run, texts=texts):
                return time_request_ms(server, "/tokenize", {"text" if server is tokenweir else "content": texts[run]})

            print_row(f"`/tokenize`, {size:,} bytes, ms", *measure_alternating(time_tokenize, servers, len(texts)))
    with peer.start_tokenweir(MODEL, "--tokens", KV_CACHE_TOKENS, "-l") as low_memory_server:
        uvloop.run(loads.run_load("decode-16", low_memory_server.port, 0))
        print_row("memory after `decode-16` with `-l`, MB", peer_memory_mb, low_memory_server.get_memory_mb())


def compare_embedding_servers(model):
    flags = ["--embeddings", "-np", 32, "-kvu", "-c", 16384]
    with (
        peer.start_llama_server(model, "--embeddings") as default_peer,
        peer.start_llama_server(model, *flags) as batched,
        peer.start_tokenweir(EMBEDDING_MODEL) as tokenweir,
    ):
        for count, tokens in (1, 16), (64, 16), (256, 32), (16, 250):

            def time_embeddings(server, run, count=count, tokens=tokens):
                generator = loads.PromptGenerator(run)
                return time_request_ms(
                    server, "/v1/embeddings", {"input": [generator.generate_prose(tokens) for _ in range(count)]}
                )

            *peer_times, tokenweir_ms = measure_alternating(time_embeddings, (default_peer, batched, tokenweir), 5)
            print_row(f"embeddings, {count} x {tokens} tokens, ms", min(peer_times), tokenweir_ms)


if __name__ == "__main__":
    print("| | llama-server | tokenweir | ratio |\n|---|---|---|---|")
    compare_chat_servers(peer.resolve_gguf(MODEL))
    compare_embedding_servers(peer.resolve_gguf(EMBEDDING_MODEL))
