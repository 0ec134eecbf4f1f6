"""The fuzz targets. Each takes arbitrary bytes, and raises if an invariant fails."""

from itertools import groupby, product
from random import Random

from server.api.openai.error_format import format_openai_error
from server.http.access import AccessControl
from server.http.handler_types import Response, Route
from server.http.router import Router
from server.ipc.tokenizer_messages import OutputFormat, TokenizerInfo
from server.output.output_parser import OutputParser
from server.output.output_processor import OutputProcessor
from tests.http.oracle import check_against_h11, generate_request, parse_requests

ROUTER = Router(
    [Route("POST", "/a/*", lambda _: Response())], AccessControl(keys=["k"], origins=["*"]), None, format_openai_error
)
BYTE_TOKENIZER_INFO = TokenizerInfo([bytes([byte]) for byte in range(256)], frozenset(), True, None, {})
OUTPUT_FORMATS = [
    OutputFormat(reasoning, start, tool_call_format, tools, one_call, drop_space)
    for reasoning, start, tool_call_format, (tools, one_call), drop_space in product(
        ["think", "harmony"],
        ["fresh", "reasoning", "content"],
        ["hermes", "llama3", "mistral"],
        [(frozenset(), False), (frozenset("fg"), False), (frozenset("fg"), True)],
        [False, True],
    )
]
MODEL_OUTPUTS = [
    ' <think>\nhm é\n</think>\n\nYes.\n<tool_call>\n{"name": "f", "arguments": {"a": ["}\\""]}}\n</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=a>\n[1]\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>g<arg_key>a</arg_key><arg_value>é</arg_value></tool_call>",
    '<|python_tag|>{"parameters": {"a": 1}, "name": "g"}',
    '{"name": "f", "arguments": "{\\"a\\": 1}"}',
    '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"name": "g"}][TOOL_CALLS]f[CALL_ID]a1[ARGS]{"a": null}',
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|end|>",
]


def fuzz_http(data):
    """Assert that any split of `data` parses the same, that h11 agrees, and that routing does not raise."""
    random = Random(data)
    check_against_h11(data, random.sample(range(len(data)), min(len(data), random.choice([1, 5, 200]))))
    for head, _ in parse_requests([data])[0]:
        routing = ROUTER.resolve_route(head)
        if routing.route:
            assert routing.key_digest or head.method == "OPTIONS"
            routing.route.handler(None)
        else:
            assert 400 <= routing.rejection.status < 500


def fuzz_output(data):
    """Assert that `data[1:]` parses the same byte by byte as in one call. `data[0]` selects the output format."""
    output_format = OUTPUT_FORMATS[sum(data[:1]) % len(OUTPUT_FORMATS)]
    tokens = data[1:] + b"."  # ends on a character boundary
    expected_deltas = OutputParser(output_format).feed(tokens.decode(errors="replace"), is_final=True)
    processor = OutputProcessor(BYTE_TOKENIZER_INFO, output_format)
    deltas = [delta for token in tokens for delta in processor.process_token(token)] + processor.flush()
    assert _merge_deltas(deltas) == _merge_deltas(expected_deltas)


def _merge_deltas(deltas):
    runs = groupby(deltas, lambda delta: (delta.kind, delta.call_index))
    return [(key, "".join(delta.text for delta in run).encode()) for key, run in runs]


def build_http_seeds():
    random = Random(0)
    preflight = "Origin: https://a\r\nAccess-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: a"
    return [
        *(generate_request(random) + generate_request(random) for _ in range(50)),
        b"POST /a/b HTTP/1.1\r\nHost: [::1]\r\nAuthorization: Bearer k\r\n\r\n",
        f"OPTIONS /a/b HTTP/1.1\r\nHost: 127.0.0.1\r\n{preflight}\r\n\r\n".encode(),
    ]


def build_output_seeds():
    return [bytes([index]) + text.encode() for index in range(len(OUTPUT_FORMATS)) for text in MODEL_OUTPUTS]


TARGETS = {"http": (fuzz_http, build_http_seeds), "output": (fuzz_output, build_output_seeds)}
