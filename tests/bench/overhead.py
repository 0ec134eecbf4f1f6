"""Python's share of the engine's time: all that it spends outside llama_decode."""

import time
from unittest import mock

import llama_cpp

from server.engine.startup import start_runners
from server.ipc.engine_messages import EngineConfig, EngineGenerateRequest, SamplingParams
from tests.models.loaded import load_vocabulary
from tests.servers import MODEL

from . import peer
from .client import SAMPLING
from .loads import PromptGenerator


def measure_python_share(runner, prompts):
    llama_decode, decode_seconds = llama_cpp.llama_decode, []

    def time_decode(*arguments):
        start_time = time.perf_counter()
        status = llama_decode(*arguments)
        decode_seconds.append(time.perf_counter() - start_time)
        return status

    for request_id, prompt in enumerate(prompts):
        runner.submit(
            EngineGenerateRequest(request_id, prompt, 128, SamplingParams(seed=request_id, ignore_eos=True, **SAMPLING))
        )
    start_time = time.perf_counter()
    with mock.patch.object(llama_cpp, "llama_decode", time_decode):
        while runner.has_requests:
            runner.step()
            runner.take_outputs()
    return 1 - sum(decode_seconds) / (time.perf_counter() - start_time)


if __name__ == "__main__":
    model, generator = peer.resolve_gguf(MODEL), PromptGenerator("overhead")
    runner = start_runners(EngineConfig([model])).generation_runner
    with load_vocabulary(model) as vocabulary:
        for stream_count in (1, 16):
            prompts = [vocabulary.tokenize(next(generator.questions).encode()) for _ in range(stream_count)]
            print(f"{stream_count} streams: {measure_python_share(runner, prompts):.1%}")
