"""A real server with a scripted engine, for outputs and faults that a small model cannot produce on demand.

Run as a module, this is the API server, which spawns the same module, with a socket argument, as its engine.
A request's seed selects its script: a JSON file in the directory given by the SCRIPTS environment variable.
"""

import asyncio
import contextlib
import itertools
import json
import os
import select
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from server.ipc.channel import ParentChannel
from server.ipc.engine_messages import (
    CancelRequest,
    EngineInfo,
    EngineOutput,
    EngineStats,
    StepOutputs,
    ToEngineMessage,
    TokenLogprob,
)

TOKENS_PER_STEP = 3


@dataclass
class Scripts:
    """Writes and controls the engine's scripts from a test."""

    server: object
    directory: Path
    seeds: itertools.count = field(default_factory=itertools.count)

    def write_script(self, text="one two three four five six seven eight nine ten", **fault_indexes):
        """Return a request that generates `text`. `wait`, `crash`, `kill` or `hang` is the index of a fault."""
        seed, tokens = next(self.seeds), self.server.post("/tokenize", {"text": text}).json()["ids"]
        (self.directory / f"{seed}.json").write_text(json.dumps({"tokens": tokens, **fault_indexes}))
        return {"messages": [{"role": "user", "content": "Go"}], "seed": seed}

    def release(self, *requests):
        for request in requests:
            (self.directory / f"{request['seed']}.go").touch()

    def get_started_seeds(self):
        """Return the seed of each request that the engine received, in order."""
        return [int(line) for line in (self.directory / "started").read_text().split()]


@contextlib.contextmanager
def start_scripted_server(*flags):
    from server.serving.preprocessing import SEED_STEP  # not at the top, since the engine must start quickly
    from tests import servers

    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "started").touch()
        env = {"SCRIPTS": directory, "SEED_STEP": str(SEED_STEP)}
        with servers.start_server(*flags, env=env, program=("-m", __name__)) as server:
            yield server, Scripts(server, Path(directory))


def get_script_seed(request):
    """Return the request's base seed. Its `n` choices have different seeds, but follow one script."""
    step = int(os.environ["SEED_STEP"])
    return min((request.sampling_params.seed - i * step) % 2**64 for i in range(128))


def run_script_step(request, directory):
    seed = get_script_seed(request)
    script = json.loads((directory / f"{seed}.json").read_text())
    output = EngineOutput(request.id, prefilled_token_count=len(request.prompt_tokens))
    for _ in range(TOKENS_PER_STEP):
        token_index = len(request.output_tokens)
        if token_index == script.get("wait") and not (directory / f"{seed}.go").exists():
            break
        if token_index in (script.get("crash"), script.get("kill"), script.get("hang")):
            if output.new_tokens:
                break
            if "hang" in script:
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL if "kill" in script else signal.SIGUSR1)
        if token_index in (len(script["tokens"]), request.max_tokens):
            output.finish_reason = "length" if token_index == request.max_tokens else "stop"
            break
        request.output_tokens.append(script["tokens"][token_index])
        output.new_tokens.append(request.output_tokens[-1])
        output.logprobs += (
            []
            if request.top_logprob_count is None
            else [TokenLogprob(-1.0, [(1000, -2.0)] * request.top_logprob_count)]
        )
    return output


def run_engine(directory):
    channel, requests = ParentChannel(ToEngineMessage), {}
    kernels = channel.receive().kernels
    if (directory / "broken").exists():
        sys.exit(3)
    channel.send(EngineInfo(1024, 1024, "scripted" if kernels == "auto" else "stock", "", 1, 0, 0, 0))
    while True:
        while select.select([channel.socket], [], [], 0.005 if requests else None)[0]:
            if isinstance(message := channel.receive(), CancelRequest):
                requests.pop(message.id, None)
            else:
                requests[message.id] = message
                with (directory / "started").open("a") as started:
                    print(get_script_seed(message), file=started)
        outputs = [run_script_step(request, directory) for request in requests.values()]
        requests = {output.id: requests[output.id] for output in outputs if not output.finish_reason}
        channel.send(StepOutputs(outputs, EngineStats()))


def run_server():
    from server.cli import main

    spawn = asyncio.create_subprocess_exec

    def spawn_scripted(*command, **options):
        if "server.workers.tokenizer_worker" in command and Path(os.environ["SCRIPTS"], "broken-tokenizer").exists():
            return spawn("false", **options)
        return spawn(
            *(
                "tests.serving.scripted_engine" if argument == "server.workers.engine_worker" else argument
                for argument in command
            ),
            **options,
        )

    asyncio.create_subprocess_exec = spawn_scripted
    main()


if __name__ == "__main__":
    run_engine(Path(os.environ["SCRIPTS"])) if len(sys.argv) == 2 else run_server()
