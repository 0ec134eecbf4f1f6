"""What replicas gain and what Ray costs: `make bench ARGS="cluster [scaling] [routing] [cost] [ceiling]"`."""

import argparse
import asyncio
import contextlib
import re
import statistics
import time

import psutil
import uvloop

from tests import servers

from . import loads
from .client import run_closed_loop, send_chat
from .cluster_stubs import MODULE, STEP_SECONDS

HELLO = [loads.make_user_message("Hello.")]
WINDOW_SECONDS = 4  # seconds


@contextlib.contextmanager
def start_cluster(model, replicas, *flags, stub=None):
    """Start a warm server with one thread per engine, unless `flags` override that. With `replicas` 0, without Ray."""
    stub_options = {"env": {"STUB": stub}, "program": ("-m", MODULE)} if stub else {}
    with servers.start_server(
        *["--replicas", replicas] * bool(replicas), *flags, model=model, **stub_options
    ) as server:
        server.wait_until(lambda: time.sleep(0.2) or server.get_load()["replicas"] == max(replicas, 1))
        uvloop.run(run_closed_loop(8, [loads.count_completion_tokens(server.port, HELLO, 4) for _ in range(8)]))
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        yield server
    psutil.wait_procs(descendants, timeout=5)


def get_cpu_seconds(server):
    """Return the CPU seconds of the API server, of the Ray driver, and of the whole process tree."""
    api_server = psutil.Process(server.process.pid)
    drivers = [child for child in api_server.children() if child.cmdline()[-1] == "driver"]
    groups = ([api_server], drivers, [api_server, *api_server.children(recursive=True)])
    return [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]


def measure_scaling(model):
    print("Tokens a second on `decode-16`, in each of two rounds")
    setups = {"one engine": (0,), "one replica": (1,), "two replicas": (2,), "one engine, two threads": (0, "-t", 2)}
    for name, setup in setups.items():
        with start_cluster(model, *setup) as server:
            rates = [uvloop.run(loads.run_load("decode-16", server.port, seed)) for seed in range(2)]
        print(f"  {name:24} {statistics.mean(rates):6.0f}  {[round(rate) for rate in rates]}", flush=True)


def measure_routing(model):
    print("Prompt tokens served from a prefix cache on `multi-turn`")
    setups = {"one engine": (0, None), "two replicas": (2, None), "two, round-robin": (2, "routing")}
    for name, (replicas, stub) in setups.items():
        with start_cluster(model, replicas, stub=stub) as server:
            before = get_prompt_token_counts(server)
            rate = uvloop.run(loads.run_load("multi-turn", server.port, 0))
            cached, total = (now - then for now, then in zip(get_prompt_token_counts(server), before, strict=True))
        print(f"  {name:24} {cached / total:6.1%}  {rate:4.0f} tokens a second", flush=True)


def get_prompt_token_counts(server):
    text = server.get("/metrics").body.decode()
    return [float(re.search(rf"^tokenweir_{kind}_tokens_total (.+)", text, re.M)[1]) for kind in ("cached", "prompt")]


async def measure_steady_state(server, stream_count):
    """Return tokens per second and the cores used by each group of `get_cpu_seconds`, once all streams decode."""

    def read_counters():
        return [time.perf_counter(), server.get_load()["generated_tokens"], *get_cpu_seconds(server)]

    def count_started_streams():
        text = server.get("/metrics").body.decode()
        return float(re.search(r"^tokenweir_time_to_first_token_seconds_count (.+)", text, re.M)[1])

    def have_all_started():
        time.sleep(0.1)
        return count_started_streams() - initial_count >= len(tasks)

    tasks, initial_count = [], count_started_streams()
    while len(tasks) < stream_count:  # in batches; opening streams is not measured
        tasks += [
            asyncio.create_task(send_chat(server.port, HELLO, 8000)) for _ in range(min(128, stream_count - len(tasks)))
        ]
        await asyncio.to_thread(servers.wait_until, have_all_started, 60)
    await asyncio.sleep(0.5)
    before = await asyncio.to_thread(read_counters)
    await asyncio.sleep(WINDOW_SECONDS)
    seconds, *changes = (now - then for now, then in zip(await asyncio.to_thread(read_counters), before, strict=True))
    assert not any(task.done() for task in tasks), "a stream ended early"
    for task in tasks:
        task.cancel()
    await asyncio.to_thread(servers.wait_until, lambda: not server.get_load()["running"])
    return [change / seconds for change in changes]


async def measure_sequential_requests(server, request_count=300):
    """Return the median latency and the mean CPU time of a one-token request, in seconds."""
    times, before = [], get_cpu_seconds(server)[-1]
    for _ in range(request_count):
        start_time = time.perf_counter()
        await send_chat(server.port, HELLO, 1)
        times.append(time.perf_counter() - start_time)
    return statistics.median(times), (get_cpu_seconds(server)[-1] - before) / request_count


def measure_ray_cost(model):
    print("With a scripted engine, counting the CPU time of all the server's processes")
    for name, replicas in {"without Ray": 0, "one replica": 1}.items():
        with start_cluster(model, replicas, stub="engine") as server:
            latency, cpu = uvloop.run(measure_sequential_requests(server))
            print(f"  {name}: a request takes {latency * 1e3:.1f} ms, and {cpu * 1e3:.1f} ms of CPU")
            for stream_count in (1, 32):
                token_rate, *_, cores = uvloop.run(measure_steady_state(server, stream_count))
                print(f"    {stream_count:2} streams: {cores / token_rate * 1e6:.0f} us of CPU a token", flush=True)
            print(f"    idle: {uvloop.run(measure_steady_state(server, 0))[-1]:.1%} of a core")


def measure_ceiling(model):
    print(f"One API server over 8 scripted replicas, whose streams each offer {1 / STEP_SECONDS:.0f} tokens a second")
    with start_cluster(model, 8, "--batch", 256, "--max-connections", 4096, stub="engine") as server:
        rate = uvloop.run(
            run_closed_loop(32, [loads.count_completion_tokens(server.port, HELLO, 1) for _ in range(640)])
        )
        print(f"  {rate:.0f} one-token requests a second")
        for stream_count in (256, 512, 1024):
            token_rate, api_server, driver, cores = uvloop.run(measure_steady_state(server, stream_count))
            print(
                f"  {stream_count:4} streams: {token_rate:6.0f} tokens a second, {token_rate / stream_count:.1f} each; "
                f"cores: API server {api_server:.2f}, driver {driver:.2f}, all {cores:.2f}",
                flush=True,
            )


def main():
    benchmarks = {
        "scaling": measure_scaling,
        "routing": measure_routing,
        "cost": measure_ray_cost,
        "ceiling": measure_ceiling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="NAME", help=f"any of {', '.join(benchmarks)} (default: all)")
    parser.add_argument("-p", "--path", default=servers.MODEL)
    options = parser.parse_args()
    if unknown := set(options.benchmarks) - set(benchmarks):
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in options.benchmarks or benchmarks:
        benchmarks[name](options.path)


if __name__ == "__main__":
    main()
