"""A real server with the real tokenizer, whose engine gives canned completions in order, for clients that send no seed.

Run as a module, this is the server. The test and the server share the directory that CANNED_DIRECTORY names.
"""

import asyncio
import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from server import cli, model_factory
from server.api import generation_handler
from server.engine.prefix_cache import count_common_prefix
from server.ipc.engine_messages import EngineInfo, EngineOutput, EngineStats, TokenLogprob
from tests import servers

CONTEXT_LENGTH = 65536
KEEP_ALIVE_SECONDS = 0.2


@dataclass
class CannedEngineControl:
    server: servers.ServerProcess
    directory: Path
    headers: dict

    def enqueue(self, text, delay=0, error=False):
        """Make `text` the next completion. `delay` precedes its first token, and with `error` it ends in a failure."""
        tokens = self.server.post("/tokenize", {"text": text}, self.headers).json()["ids"]
        index = len(list(self.directory.glob("*.completion")))
        (self.directory / f"{index}.completion").write_text(json.dumps([tokens, delay, error]))

    def get_request(self, index=-1):
        """Return an engine request as a dict, with its prompt as text under "prompt"."""
        request = json.loads((self.directory / "requests").read_text().splitlines()[index])
        return request | {
            "prompt": self.server.post("/detokenize", {"ids": request["ids"]}, self.headers).json()["text"]
        }


@contextlib.contextmanager
def start_canned_server(*flags, headers=None, **options):
    """`headers` must hold a key if `flags` ask for one."""
    with tempfile.TemporaryDirectory() as directory:
        options |= {"env": {"CANNED_DIRECTORY": directory}, "program": ("-m", __name__)}
        with servers.start_server(*flags, **options) as server:
            yield server, CannedEngineControl(server, Path(directory), headers or {})


def format_tool_call(name, arguments):
    """Return a call as SmolLM2 is prompted to write it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class CannedEngine:
    status, status_reason, restart_count, replica_count = "ok", "", 0, 1
    info, stats = EngineInfo(CONTEXT_LENGTH, CONTEXT_LENGTH, "canned", "", 1, 0, 0, 0), EngineStats()

    def __init__(self, *_):
        self._directory = Path(os.environ["CANNED_DIRECTORY"])
        self._tasks, self._request_count, self._previous_tokens = {}, 0, []

    async def start(self):
        pass

    async def close(self):
        pass

    def submit(self, request, on_output):
        record = {"ids": request.prompt_tokens, "grammar": request.grammar, "max_tokens": request.max_tokens}
        record |= {name: getattr(request.sampling_params, name) for name in ("temperature", "top_k", "top_p", "seed")}
        record["prompt_logprobs"] = request.prompt_logprobs
        with (self._directory / "requests").open("a") as file:
            print(json.dumps(record), file=file)
        completion = json.loads((self._directory / f"{self._request_count}.completion").read_text())
        self._request_count += 1
        self._tasks[request.id] = asyncio.create_task(self._generate_tokens(request, on_output, *completion))

    def cancel(self, request_id):
        if task := self._tasks.pop(request_id, None):
            task.cancel()

    async def _generate_tokens(self, request, on_output, tokens, delay, error):
        """The prefix cache is imitated: a prompt's common prefix with the previous sequence counts as cached."""
        cached_token_count = count_common_prefix(self._previous_tokens, request.prompt_tokens)
        prompt_fields = {"prefilled_token_count": len(request.prompt_tokens), "cached_token_count": cached_token_count}
        if request.prompt_logprobs:
            prompt_fields["prompt_logprobs"] = [TokenLogprob(-1.0, [])] * (len(request.prompt_tokens) - 1)
        self._previous_tokens = request.prompt_tokens + tokens
        remaining = request.max_tokens - len(request.output_tokens)
        logprobs = (
            []
            if request.top_logprob_count is None
            else [TokenLogprob(-1.0, [(1000, -2.0)] * request.top_logprob_count)]
        )
        await asyncio.sleep(delay)
        for token in tokens[:remaining]:
            on_output(EngineOutput(request.id, [token], logprobs, **prompt_fields))
            await asyncio.sleep(0)
        finish_reason = "error" if error else "length" if len(tokens) >= remaining else "stop"
        on_output(
            EngineOutput(request.id, finish_reason=finish_reason, error="Canned failure." * error, **prompt_fields)
        )


if __name__ == "__main__":
    model_factory.EngineSupervisor = CannedEngine
    generation_handler.KEEP_ALIVE_SECONDS = KEEP_ALIVE_SECONDS
    cli.main()
