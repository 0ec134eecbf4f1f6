"""The tokenizer worker's thread CPU time for a long agent history, with no model: python -m tests.bench.history"""

import json
import statistics
import time

import msgspec

from server.ipc.tokenizer_messages import ChatPromptRequest, TokenizerConfig
from server.workers.tokenizer_worker import TokenizerWorker
from tests.tokenization.samples import make_assistant_turn, make_system_turn, make_tool, make_user_turn
from tests.tokenization.vocabularies import get_model_files, read_template_source

MESSAGE_COUNT, TOOL_COUNT, ROUND_COUNT = 200, 100, 11
PROSE = "The parser fails on an empty file, so please read the module and explain which check is missing. "
CODE = 'def read_{0}(rows):\n    if len(rows) < {0}:\n        raise ValueError("too few rows")\n    return rows[{0}]\n'


def build_request():
    """Return a request in which a question, a call, its result and an answer repeat."""
    properties = {key: {"type": "string", "description": f"The {key} to use."} for key in ("path", "pattern", "mode")}
    tools = [make_tool(f"tool_{index}", PROSE, **properties) for index in range(TOOL_COUNT)]
    messages = [make_system_turn(10 * PROSE)]
    for index in range(MESSAGE_COUNT // 4):
        function = {"name": f"tool_{index}", "arguments": json.dumps({"path": f"src/module_{index}.py", "mode": "r"})}
        messages += [
            make_user_turn(f"{index}. {PROSE}"),
            {
                **make_assistant_turn(""),
                "tool_calls": [{"id": f"call_{index}", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": f"call_{index}", "content": 4 * CODE.format(index)},
            make_assistant_turn(f"{index}. {2 * PROSE}"),
        ]
    return ChatPromptRequest([*messages, make_user_turn(PROSE)], tools=tools)


def measure_request(worker, payload):
    """Return the CPU milliseconds to decode and handle `payload` and encode the response, and the token count."""
    start = time.thread_time()
    response = worker.handle_request(msgspec.msgpack.decode(payload, type=ChatPromptRequest))
    msgspec.msgpack.encode(response)
    return 1000 * (time.thread_time() - start), len(response.tokens)


def main():
    smollm2_template = TokenizerWorker(TokenizerConfig(get_model_files("byte-level"))).tokenizer.templates["default"]
    templates = {"SmolLM2": smollm2_template, "Qwen3": read_template_source("Qwen-Qwen3-0.6B")}
    payload = msgspec.msgpack.encode(build_request())
    print("| template | vocabulary | tokens | first request, ms | median of later requests, ms |\n" + "|---" * 5 + "|")
    for name, source in templates.items():
        for vocabulary, label in (("byte-level", "SmolLM2's tokenizer.json"), ("qwen2", "Qwen2's GGUF")):
            worker = TokenizerWorker(TokenizerConfig(get_model_files(vocabulary), chat_template=source))
            first, token_count = measure_request(worker, payload)
            later = statistics.median(measure_request(worker, payload)[0] for _ in range(ROUND_COUNT))
            print(f"| {name} | {label} | {token_count} | {first:.1f} | {later:.1f} |")


if __name__ == "__main__":
    main()
