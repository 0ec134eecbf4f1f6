import json
import threading

import jsonschema
import llama_cpp
import pytest
from msgspec.structs import replace

from server.engine.structured_output import GrammarCompiler
from server.tokenization.json_grammar import SINGLE_LINE_JSON_OPTIONS
from tests.engine.driver import Driver, make_request, make_tokens

FIELDS = {
    "the_colour_of_the_front_door": {"enum": ["red", "green"]},
    "number_of_rooms_on_the_ground_floor": {"type": "integer", "minimum": 1, "maximum": 99},
    "name": {"type": "string", "maxLength": 6},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
GRAMMAR = "start: %json " + json.dumps(SCHEMA | {"x-guidance": SINGLE_LINE_JSON_OPTIONS})


def make_grammar_request(request_id=0, max_tokens=200, grammar=GRAMMAR, **options):
    return make_request(
        request_id, make_tokens(1, 6), max_tokens, {"temperature": 1.0, "seed": request_id}, grammar=grammar, **options
    )


def detokenize(model, tokens):
    buffer, vocabulary = bytes(256), model.weights.vocabulary
    return b"".join(
        buffer[: llama_cpp.llama_token_to_piece(vocabulary, t, buffer, 256, 0, True)] for t in tokens
    ).decode()


@pytest.mark.parametrize("logprobs", [None, 0])
def test_concurrent_random_outputs_match_the_schema_under_drafts_and_preemption(tiny_model, logprobs):
    with Driver(tiny_model, kv_cache_tokens=256, drafts=True) as driver:
        results = driver.run(*(make_grammar_request(n, top_logprob_count=logprobs) for n in range(8)))
    for result in results:
        jsonschema.validate(json.loads(detokenize(tiny_model, result.new_tokens)), SCHEMA)
        assert result.finish_reason == "stop" and len(result.logprobs) == (
            0 if logprobs is None else len(result.new_tokens)
        )


@pytest.mark.parametrize("logprobs", [None, 0])
def test_each_draft_row_gets_the_bitmask_of_the_tokens_before_it(tiny_model, logprobs):
    constrained = make_grammar_request(
        max_tokens=90, grammar='start: (/[ab]/ "cd" /[ef]/)+ "."', top_logprob_count=logprobs
    )
    constrained.sampling_params = replace(constrained.sampling_params, temperature=0, repeat_penalty=0.2)
    with Driver(tiny_model) as baseline, Driver(tiny_model, drafts=True) as speculative:
        (expected,), (result,) = baseline.run(constrained), speculative.run(constrained)
        assert speculative.runner.stats.accepted_draft_count > 0
    assert (result.new_tokens, result.logprobs) == (expected.new_tokens, expected.logprobs)


def test_forced_tokens_need_no_step_each(real_model):
    with Driver(real_model) as driver:
        (result,) = driver.run(make_grammar_request())
    jsonschema.validate(json.loads(detokenize(real_model, result.new_tokens)), SCHEMA)
    assert len(driver.batches) < len(result.new_tokens) / 2


def test_slices_change_no_bitmask(real_model, monkeypatch):
    grammar = "start: %json " + json.dumps({"type": "string", "minLength": 40, "maxLength": 60})

    def iter_bitmasks():
        matcher = GrammarCompiler(real_model.weights.vocabulary, real_model.weights.end_tokens).build_matcher(
            grammar, []
        )
        for token in result.new_tokens:
            yield matcher.compute_bitmask()
            assert matcher.consume_token(token)

    with Driver(real_model) as driver:
        (result,) = driver.run(make_grammar_request(grammar=grammar))
    sliced = list(iter_bitmasks())
    monkeypatch.setattr("server.engine.structured_output.SLICES", [])
    assert sliced == list(iter_bitmasks())


def test_forced_tokens_are_model_input(tiny_model):
    with Driver(tiny_model) as driver:
        (result,) = driver.run(make_grammar_request())
    model_input = [token for batch in driver.batches for chunk in batch for token in chunk.tokens]
    assert model_input == (make_tokens(1, 6) + result.new_tokens)[: len(model_input)] and len(model_input) > len(
        result.new_tokens
    )


def test_a_fully_forced_output(tiny_model):
    with Driver(tiny_model) as driver:
        (result,) = driver.run(make_grammar_request(grammar='start: "yes, é!"'))
    assert (detokenize(tiny_model, result.new_tokens), result.finish_reason, result.prefilled_token_count) == (
        "yes, é!",
        "stop",
        6,
    )


@pytest.mark.parametrize("prefix_length", [0, 5, 45])
def test_a_request_is_truncated_and_resumed_among_forced_tokens(tiny_model, prefix_length):
    with Driver(tiny_model) as driver:
        complete, prefix = driver.run(
            make_grammar_request(), replace(make_grammar_request(max_tokens=prefix_length), id=1)
        )
        (resumed,) = driver.run(make_grammar_request(output_tokens=prefix.new_tokens))
    assert (len(prefix.new_tokens), prefix.finish_reason) == (prefix_length, "length")
    assert prefix.new_tokens + resumed.new_tokens == complete.new_tokens


def test_a_grammar_that_cannot_be_compiled_fails_only_its_own_request(tiny_model, monkeypatch):
    with Driver(tiny_model) as driver:
        broken, unconstrained = driver.run(make_grammar_request(grammar="start: nowhere"), make_request(1, [5], 3))
        monkeypatch.setattr(GrammarCompiler, "_tokenizer", property(lambda _: 1 / 0))
        (unreadable,) = driver.run(make_grammar_request())
    assert [result.finish_reason for result in (broken, unreadable, unconstrained)] == ["error", "error", "length"]
    assert "cannot be enforced" in broken.error and "cannot be enforced" in unreadable.error


def test_decodes_continue_while_grammars_compile_and_compilation_can_be_cancelled(tiny_model, monkeypatch):
    release, compile_grammar = threading.Event(), GrammarCompiler._compile_grammar
    monkeypatch.setattr(
        GrammarCompiler, "_compile_grammar", lambda *arguments: release.wait(60) and compile_grammar(*arguments)
    )
    with Driver(tiny_model) as driver:
        kept, *cancelled = (driver.submit(make_grammar_request(n)) for n in range(4))
        decoding = driver.submit(make_request(9, [5], 10))
        for _ in range(10):
            driver.step()
        for result in cancelled:
            driver.runner.cancel(result.id)
        release.set()
        assert decoding.finish_reason == "length" and not kept.new_tokens
        driver.run()
    assert kept.finish_reason == "stop" and not any(result.new_tokens or result.finish_reason for result in cancelled)
