"""Runs engine requests through a real CausalRunner in the test process."""

from contextlib import closing, contextmanager
from random import Random
from unittest.mock import patch

from gguf import GGUFWriter

from server.backend.llama import ContextConfig
from server.engine import model_loader
from server.engine.runners.causal import CausalRunner
from server.ipc.engine_messages import (
    EngineConfig,
    EngineGenerateRequest,
    EngineOutput,
    SamplingParams,
    pack_logit_bias,
)

POOLING_CONFIG = ContextConfig(kv_cache_tokens=128, max_sequences=4, max_batch_tokens=128, thread_count=1)


def make_tokens(seed, length):
    """Return `length` ids from the tiny models' vocabulary. Different seeds give different first tokens."""
    return [3 + seed, *Random(seed).choices(range(3, 384), k=length - 1)]


def build_sampling(logit_bias=None, **params):
    return SamplingParams(logit_bias=pack_logit_bias(logit_bias or {}), **params)


def make_request(request_id, prompt, max_tokens, sampling=None, **options):
    sampling_params = build_sampling(**{"ignore_eos": True} | (sampling or {}))
    return EngineGenerateRequest(request_id, prompt, max_tokens, sampling_params, **options)


@contextmanager
def open_model(path, kernels="stock"):
    """Yield a LoadedModel. With "auto", the custom kernels always win the autotuning, so that no test is timed."""
    with patch("server.kernels.autotune.Autotuner.prefers_custom_gemm", return_value=True):
        model = model_loader.load_model([str(path)], EngineConfig([], kernels=kernels), 1)
    with closing(model.weights):
        yield model


@contextmanager
def write_suppressed_tokens(tokens):
    """Add tokenizer.ggml.suppress_tokens to each GGUF file that is written inside the block."""
    write_header = GGUFWriter.write_header_to_file

    def write_header_with_key(writer, *arguments, **options):
        writer.add_array("tokenizer.ggml.suppress_tokens", tokens)
        write_header(writer, *arguments, **options)

    with patch.object(GGUFWriter, "write_header_to_file", write_header_with_key):
        yield


def select_all_drafts(proposals, batch_size, draft_budget):
    drafts = {}
    for sequence, proposal in proposals.items():
        if tokens := proposal.tokens[:draft_budget]:
            drafts[sequence] = tokens
            draft_budget -= len(tokens)
    return drafts


class Driver:
    """Records each batch in `batches`. It verifies all draft tokens or none, so that they do not depend on timing."""

    def __init__(self, model, kv_cache_tokens=1024, max_sequences=8, max_batch_tokens=64, thread_count=1, **options):
        config = ContextConfig(
            kv_cache_tokens=kv_cache_tokens,
            max_sequences=max_sequences,
            max_batch_tokens=max_batch_tokens,
            thread_count=thread_count,
        )
        self.context = model.create_context(config)
        select_drafts = select_all_drafts if options.pop("drafts", False) else lambda *_: {}
        self.runner = CausalRunner(self.context, **options)
        self.runner.speculation_policy.select_drafts = select_drafts
        self.results, self.batches = {}, []
        decode = self.context.decode
        self.context.decode = lambda chunks: (self.batches.append(chunks), decode(chunks))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.close()

    @property
    def computed_token_count(self):
        return sum(len(chunk.tokens) for batch in self.batches for chunk in batch)

    def submit(self, request):
        """Submit `request`, and return an EngineOutput that accumulates all its outputs."""
        self.runner.submit(request)
        self.results[request.id] = EngineOutput(request.id)
        return self.results[request.id]

    def step(self):
        """Run one step, and return its outputs."""
        self.runner.step()
        outputs = self.runner.take_outputs()
        for output in outputs:
            result = self.results[output.id]
            assert not result.finish_reason, "no output follows a final output"
            result.new_tokens += output.new_tokens
            result.logprobs += output.logprobs
            result.prompt_logprobs += output.prompt_logprobs
            for name in ("queue_seconds", "prefilled_token_count", "cached_token_count", "finish_reason", "error"):
                setattr(result, name, getattr(output, name))
        return outputs

    def run(self, *requests, steps_between=0):
        results = []
        for request in requests:
            results.append(self.submit(request))
            for _ in range(steps_between):
                self.step()
        while self.runner.has_requests:
            self.step()
        assert all(result.finish_reason for result in results) and self.runner.stats.kv_used == 0
        return results
