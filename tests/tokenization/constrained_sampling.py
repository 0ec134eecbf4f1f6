"""Runs a prompt's grammar as the engine would, on given text or on random tokens."""

import random
from functools import cache

import numpy as np
from llguidance import LLMatcher

from server.engine.structured_output import LlguidanceVocabulary
from server.ipc.tokenizer_messages import TokenizerInfo
from server.output.format_table import REASONING_FORMATS, TOOL_CALL_FORMATS
from server.output.output_processor import OutputProcessor
from tests.output.outputs import join_deltas
from tests.tokenization.vocabularies import get_tokenizer

MAX_SAMPLING_STEPS = 3000


@cache
def load_engine_vocabulary(vocabulary):
    """Return llguidance's tokenizer and the API server's TokenizerInfo."""
    tokenizer = get_tokenizer(vocabulary)
    info = TokenizerInfo(tokenizer.pieces, tokenizer.control_ids, True, None, {})
    end_token_ids = frozenset([tokenizer.added_tokens[tokenizer.special_tokens["eos_token"]]])
    return LlguidanceVocabulary(tokenizer.vocabulary, end_token_ids).ll_tokenizer, info


def create_matcher(prompt, vocabulary):
    return LLMatcher(load_engine_vocabulary(vocabulary)[0], prompt.grammar, log_level=0)


def encode_exactly(text, vocabulary):
    """Return tokens whose pieces are `text`, without the spaces that SentencePiece adds."""
    tokenizer, engine_tokenizer = get_tokenizer(vocabulary), load_engine_vocabulary(vocabulary)[0]
    tokens = []
    for token in tokenizer.encode(text):
        piece = tokenizer.pieces[token].decode(errors="replace")
        if piece in tokenizer.added_tokens and engine_tokenizer.is_special_token(token):
            before, _, text = text.partition(piece)
            tokens += [*engine_tokenizer.greedy_tokenize(before), token]
    return tokens + engine_tokenizer.greedy_tokenize(text)


def is_accepted(prompt, vocabulary, text):
    matcher = create_matcher(prompt, vocabulary)
    return matcher.consume_tokens(encode_exactly(text, vocabulary)) and matcher.is_accepting()


def sample_output(prompt, vocabulary, seed):
    """Sample allowed tokens at random, often trying a marker of the format, and return the parsed output."""
    rng, matcher = random.Random(seed), create_matcher(prompt, vocabulary)
    engine_tokenizer, info = load_engine_vocabulary(vocabulary)
    processor, deltas = OutputProcessor(info, prompt.output_format), []
    markers = [encode_exactly(marker, vocabulary) for marker in _list_markers(prompt.output_format)]
    for _ in range(MAX_SAMPLING_STEPS):
        tokens = rng.choice([each for each in markers if matcher.validate_tokens(each) == len(each)] or [None])
        if matcher.is_accepting() and rng.random() < 0.2:
            tokens = [engine_tokenizer.eos_token]
        elif tokens is None or rng.random() < 0.5:
            tokens = [int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))))]
        assert not matcher.is_error(), matcher.get_error()
        if tokens == [engine_tokenizer.eos_token]:
            output = join_deltas(deltas + processor.flush())
            assert processor.has_complete_calls == bool(output.calls), output
            return output
        assert matcher.consume_tokens(tokens), matcher.get_error()
        deltas += [delta for token in tokens for delta in processor.process_token(token)]
    raise AssertionError(f"The output did not end: {join_deltas(deltas)}")


def _list_markers(output_format):
    reasoning_format = REASONING_FORMATS[output_format.reasoning_format]
    call_format = TOOL_CALL_FORMATS[output_format.tool_call_format]
    markers = [reasoning_format.opener, reasoning_format.closer, reasoning_format.content_closer, call_format.opener]
    markers.append(getattr(call_format.syntax, "string_delimiter", ""))
    markers.append(getattr(call_format.syntax, "parameter", "").partition("$value")[2].partition("$")[0])
    return [marker for marker in [*markers, '"', "'", "}", "]", ")"] if marker]
