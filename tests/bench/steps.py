"""Step times with the ggml and the custom kernels, with no server, for given models or random ones of width 2048."""

import argparse
import ctypes
import statistics
import tempfile
import time
from pathlib import Path

import llama_cpp

from server.backend.batch import ScheduledChunk
from server.backend.llama import ContextConfig
from server.backend.resources import count_usable_cores
from server.engine.model_loader import load_model
from server.ipc.engine_messages import EngineConfig
from tests.models.tiny import write_tiny_model

from . import peer

STREAM_COUNTS, CONTEXT_TOKENS, PROMPT_TOKENS, ROUND_COUNT = (1, 4, 16), 64, 256, 3
FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_K_M": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M}
SHAPES = {
    "dense": {"layers": 8, "hidden": 5632},
    "8 of 64 experts": {"architecture": "qwen3moe", "layers": 4, "hidden": 768, "experts": (64, 8)},
}


def open_context(model, kernels, **sizes):
    shards = [str(model)]
    config = ContextConfig(max_batch_tokens=512, thread_count=count_usable_cores(), **sizes)
    return load_model(shards, EngineConfig(shards, kernels=kernels), count_usable_cores()).create_context(config)


def time_step(context, chunks):
    start_time = time.perf_counter()
    context.decode(chunks)
    context.get_logits(1)
    seconds = time.perf_counter() - start_time
    for chunk in chunks:
        context.truncate_sequence(chunk.seq_id, chunk.start)
    return seconds


def compare_kernels(label, model):
    contexts = [open_context(model, kernels, kv_cache_tokens=2048, max_sequences=17) for kernels in ("stock", "auto")]
    for context in contexts:
        for seq_id in range(max(STREAM_COUNTS)):
            context.decode([ScheduledChunk(seq_id, 0, list(range(seq_id, seq_id + CONTEXT_TOKENS)), 1)])
    batches = [
        [ScheduledChunk(seq_id, CONTEXT_TOKENS, [seq_id], 1) for seq_id in range(stream_count)]
        for stream_count in STREAM_COUNTS
    ]
    cells, ratios = [label], []
    for chunks, repeat_count in [
        *((batch, 5) for batch in batches),
        ([ScheduledChunk(16, 0, list(range(PROMPT_TOKENS)), 1)], 1),
    ]:
        rounds = [
            [[time_step(context, chunks) for _ in range(repeat_count)] for context in contexts]
            for _ in range(ROUND_COUNT)
        ]
        ggml_seconds, custom_seconds = (
            statistics.median(seconds for round_times in rounds for seconds in round_times[side]) for side in (0, 1)
        )
        ratios.append(ggml_seconds / custom_seconds)
        cells.append(f"{ggml_seconds * 1e3:.1f} / {custom_seconds * 1e3:.1f} = {ggml_seconds / custom_seconds:.2f}")
    print("|", " | ".join(cells), f"| {statistics.geometric_mean(ratios):.2f} |", flush=True)


def write_random_models(directory):
    source, target = directory / "f16.gguf", directory / "quantized.gguf"
    for shape_name, shape in SHAPES.items():
        write_tiny_model(source, width=2048, heads=32, kv_heads=8, vocabulary_size=32000, dtype="f16", **shape)
        for label, file_type in FILE_TYPES.items():
            params = llama_cpp.llama_model_quantize_default_params()
            params.ftype = file_type
            target.unlink(missing_ok=True)  # the previous file is still mapped
            assert llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.pointer(params)) == 0
            yield f"{shape_name}, {label}", target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="as for -p")
    models = [(spec, peer.resolve_gguf(spec)) for spec in parser.parse_args().models]
    print(
        "| ms, ggml / custom |",
        *(f"{stream_count} streams |" for stream_count in STREAM_COUNTS),
        f"{PROMPT_TOKENS}-token prompt | mean |",
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        for name, path in models or write_random_models(Path(temp_directory)):
            compare_kernels(name, path)
