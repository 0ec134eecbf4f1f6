"""`make fuzz`: atheris on the HTTP and output parsers, then schemathesis on a server that this starts on loopback."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter

from tests import servers
from tests.fuzz.targets import TARGETS

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
ENVIRONMENT = {"PYTHONPATH": str(servers.ROOT), "SCHEMATHESIS_HOOKS": "tests.fuzz.hooks", "NO_PROXY": "127.0.0.1"}


def run_module(arguments, directory, seconds):
    """Return whether the module succeeded. Both fuzzers stop after `seconds`, so the timeout only catches a hang."""
    command = [sys.executable, "-m", *arguments.split()]
    return subprocess.run(command, cwd=directory, env=os.environ | ENVIRONMENT, timeout=seconds + 300).returncode == 0


def fuzz_parser(name, directory, seconds):
    flags = f"-max_total_time={seconds} -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1"
    return run_module(f"tests.fuzz.guided {name} {flags}", directory, seconds)


def fuzz_api(directory, seconds):
    with servers.start_server(
        "--tokens", 4096, "--embedding-model", EMBEDDING_MODEL, "--allow-request-templates"
    ) as server:
        flags = f"--checks {CHECKS} --max-time {seconds} --request-timeout 60 --max-redirects 0 --warnings off"
        command = f"schemathesis.cli run {server.url}/openapi.json {flags} --suppress-health-check all"
        passed = run_module(command, directory, seconds)
        # An error inside a stream, or a crash that was recovered, is a 200 to schemathesis.
        lines = server.read_log().partition("Serving ")[2].splitlines()[1:]
        error_lines = [line for line in lines if " outcome=" not in line or " outcome=error" in line]
        print(
            "Accepted requests:",
            dict(Counter(re.findall(r" outcome=(\w+)", server.read_log()))),
            *error_lines,
            sep="\n",
        )
        crashed = re.search(r"_restarts_total [1-9].*", server.get("/metrics").body.decode())
        return passed and not error_lines and not crashed and server.get("/health").status == 200


def main():
    names = [*TARGETS, "api"]
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--only", choices=names)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    options = parser.parse_args()
    failures = []
    for name in [options.only] if options.only else names:
        print(f"Fuzzing {name} for {options.seconds} s.", flush=True)
        directory = tempfile.mkdtemp(prefix=f"tokenweir-fuzz-{name}-")
        if fuzz_api(directory, options.seconds) if name == "api" else fuzz_parser(name, directory, options.seconds):
            shutil.rmtree(directory)
        else:
            failures.append(f"{name} failed; its inputs are in {directory}")
    sys.exit("\n".join(failures) or 0)


main()
