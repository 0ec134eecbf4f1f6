"""Compiles grammars into llguidance matchers on worker threads, so that a large schema stalls no decode."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ..backend.llama_vocab import LlamaVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Token sets that a bitmask can allow as a whole. llguidance holds the GIL while it indexes each, which stalls every
# decode. This one, short runs of a JSON string, gives nearly all the speedup of its default four.
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,10}']
SPECIAL_TOKEN_PREFIX = b"\xff"  # llguidance's marker of a token that a grammar can match only by id
DUMMY_PREFIX = b"\x02"  # absorbs the space that some tokenizers prepend to a text


class LlguidanceVocabulary:
    """The vocabulary in llguidance's format. Calling it tokenizes text that a grammar forces, byte for byte.

    llama.cpp may not: it parses "<think>" in a JSON string as a special token, and adds spaces after added tokens.
    """

    def __init__(self, vocabulary: LlamaVocabulary, end_tokens: frozenset[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._vocabulary = vocabulary
        self.tokens = list(map(self._get_token_bytes, range(vocabulary.size)))
        self._prefixes = [b"", DUMMY_PREFIX] if DUMMY_PREFIX in self.tokens else [b""]
        self.eos_token_id, self.bos_token_id = min(end_tokens, default=None), None
        self.ll_tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_tokens) or None, slices=SLICES)

    def _get_token_bytes(self, token: int) -> bytes:
        piece, (is_control, is_added) = self._vocabulary.get_piece(token), self._vocabulary.get_token_flags(token)
        return SPECIAL_TOKEN_PREFIX + piece if is_control or (is_added and piece.startswith(b"<")) else piece

    def __call__(self, text: str) -> list[int]:
        data, tokenize = text.encode(), self._vocabulary.tokenize
        for prefix in self._prefixes:
            tokens = tokenize(prefix + data)[len(tokenize(prefix)) :]
            if b"".join(self.tokens[token] for token in tokens) == data:
                return tokens
        return self.ll_tokenizer.greedy_tokenize(text)


class GrammarCompiler:
    def __init__(self, vocabulary: Any, end_tokens: frozenset[int]) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._executor = ThreadPoolExecutor(2)  # llguidance compiles without the GIL
        self._compile_cached = lru_cache(16)(self._compile_grammar)
        self._futures: dict[int, Future[LLMatcher]] = {}  # by request id

    @property
    def has_pending(self) -> bool:
        return bool(self._futures)

    def submit(self, request_id: int, grammar: str, output_tokens: list[int]) -> None:
        """Start to build a matcher for `take_finished`."""
        self._futures[request_id] = self._executor.submit(self.build_matcher, grammar, output_tokens)

    def cancel(self, request_id: int) -> None:
        if future := self._futures.pop(request_id, None):
            future.cancel()

    def take_finished(self, timeout: float) -> list[tuple[int, "LLMatcher | None"]]:
        """Wait up to `timeout` seconds for any matcher. Returns request ids with their matchers, or None on failure."""
        done = wait(self._futures.values(), timeout, FIRST_COMPLETED).done
        finished = [(request_id, future) for request_id, future in self._futures.items() if future in done]
        for request_id, _ in finished:
            del self._futures[request_id]
        return [(request_id, None if future.exception() else future.result()) for request_id, future in finished]

    def build_matcher(self, grammar: str, output_tokens: list[int]) -> "LLMatcher":
        """Return a new matcher of `grammar` that has consumed `output_tokens`."""
        matcher = self._compile_cached(grammar).deep_copy()
        matcher.consume_tokens(output_tokens)
        return matcher

    def index_vocabulary(self) -> None:
        """Build llguidance's token index now, since it would stall every decode on first use."""
        wait([self._executor.submit(lambda: self._tokenizer)])  # on failure, each request with a grammar gets an error

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        return LlguidanceVocabulary(LlamaVocabulary(self._vocabulary), self._end_tokens).ll_tokenizer

    def _compile_grammar(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._tokenizer, grammar, log_level=0)
