"""Runs wrk with as many connections as the server's concurrency limit, then with far more than its queue capacity."""

import argparse
import resource
import subprocess
from pathlib import Path

from tests.servers import MODEL

from . import peer

MEMORY_SAMPLE_COUNT = 6


def run_wrk(model, connection_count, seconds):
    script = Path(__file__).with_name("generate.lua")
    with peer.start_tokenweir(model) as server:
        command = [
            "wrk",
            "-t1",
            f"-c{connection_count}",
            f"-d{seconds}s",
            "--timeout",
            "120s",
            "-s",
            script,
            server.url,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            memory_samples = []
            while wrk.poll() is None:
                try:
                    wrk.wait(seconds / MEMORY_SAMPLE_COUNT)
                except subprocess.TimeoutExpired:
                    memory_samples.append(f"{server.get_memory_mb():.0f}")
            report = wrk.stdout.read().splitlines()[-1]
    print(f"{connection_count} connections: {report}; memory samples in MB: {' '.join(memory_samples)}", flush=True)
    return float(report.rpartition(" ")[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="as for -p")
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    baseline_rate, overloaded_rate = (
        run_wrk(options.model, connection_count, options.seconds) for connection_count in (32, 1000)
    )
    print(f"Overloaded, it keeps {overloaded_rate / baseline_rate:.0%} of its tokens a second.")
