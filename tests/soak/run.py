"""Runs a mixed load at twice the capacity while killing workers, and compares outputs with an idle server's."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests import servers
from tests.soak import clients

BATCH = QUEUE = 4
KV_TOKENS = 384  # small enough that requests are preempted and prefixes evicted
CLIENT_COUNT = 2 * (BATCH + QUEUE)
MB = 1 << 20
MAX_GROWTH = {"API server MB": 5, "engine MB": 40, "tokenizer MB": 40, "descriptors": CLIENT_COUNT}


def run_client(stop, server, cases, rng, source, batch_invariant):
    """Send requests from the address `source` until `stop` is set. Return the outcome counts and the failures."""
    counts, failures = Counter(), []
    while not stop.is_set():
        (path, body), expected = rng.choice(cases)
        (behaviour,) = rng.choices(list(clients.BEHAVIOURS), list(clients.BEHAVIOURS.values()))
        try:
            if (choices := behaviour(server, path, body, source, rng)) is not None:
                assert choices.keys() == expected.keys() and all(
                    len(reasons) == 1 for _, reasons in choices.values()
                ), choices
                assert choices == expected or not batch_invariant, f"{choices} is not {expected}"
            counts[behaviour.__name__] += 1
        except clients.RejectedError:
            counts["rejected"] += 1
            stop.wait(rng.uniform(0.05, 0.5))
        except Exception as error:
            failures.append(f"{behaviour.__name__} {path} seed {body['seed']}: {error!r}")
    return counts, failures


def kill_workers(seconds, server, rng):
    """Kill the engine and a tokenizer worker alternately. Wait for progress in between, to avoid a crash loop."""
    counts, deadline = Counter(), time.monotonic() + seconds
    while time.monotonic() < deadline or len(counts) < 2:
        initial_tokens = server.get_load()["generated_tokens"]
        time.sleep(rng.uniform(0.5, 1.5) * min(seconds / 5, 10))
        server.wait_until(lambda: server.get_load()["generated_tokens"] > initial_tokens or time.sleep(0.2))  # noqa: B023
        worker_name = "tokenizer" if counts.total() % 2 else "engine"
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rng.choice(server.find_children(worker_name)).kill()
            counts[f"{worker_name} kills"] += 1
    return counts


def sample_resources(server):
    """Return memory and descriptor usage. Only the largest tokenizer worker counts, because their number varies."""
    usage = dict.fromkeys(MAX_GROWTH, 0)
    for name in ("engine", "tokenizer"):
        for child in server.find_children(name):
            with contextlib.suppress(psutil.Error):
                usage[f"{name} MB"] = max(usage[f"{name} MB"], child.memory_info().rss / MB)
    api_server_mb = psutil.Process(server.process.pid).memory_info().rss / MB
    return usage | {"API server MB": api_server_mb, "descriptors": count_descriptors(server)}


def sample_until(stop, server):
    samples = [sample_resources(server)]
    while not stop.wait(0.5):
        samples.append(sample_resources(server))
    return samples


def count_descriptors(server):
    """Return the API server's open descriptors, excluding the socket to each worker."""
    return psutil.Process(server.process.pid).num_fds() - len(server.find_children())


def check_resource_growth(samples):
    """Return a failure for each resource that grew after the first half. Peaks are used: a new worker is small."""
    half, failures = len(samples) // 2, []
    for name, max_growth in MAX_GROWTH.items():
        first_peak, second_peak = (max(usage[name] for usage in part) for part in (samples[:half], samples[half:]))
        print(f"{name}: {first_peak:.0f} at most in the first half, {second_peak:.0f} in the second")
        failures += [f"{name} grew by {second_peak - first_peak:.0f}"] * (second_peak > first_peak + max_growth)
    return failures


def check_idle_state(server, descriptors_before):
    def get_leftovers():
        # A worker that was killed while idle keeps its socket until its next request.
        server.post("/tokenize", {"text": ""})
        load = server.get_load()
        time.sleep(0.2)  # for that connection to close
        return load["running"], load["waiting"], load["kv_used"], max(count_descriptors(server) - descriptors_before, 0)

    try:
        servers.wait_until(lambda: server.get("/health").status == 200 and not any(get_leftovers()), timeout=60)
    except AssertionError:
        return [f"running requests, waiting requests, KV cells and extra descriptors when idle: {get_leftovers()}"]
    print(f"descriptors when idle: {descriptors_before} before, {count_descriptors(server)} after")
    return ["the log holds a traceback"] * ("Traceback" in server.read_log())


def run_soak(seconds, seed):
    """Return the outcome counts and a list of failures."""
    rng, stop = random.Random(seed), threading.Event()
    with servers.start_server("--batch", BATCH, "--queue", QUEUE, "--tokens", KV_TOKENS) as server:
        descriptors_before = count_descriptors(server)
        batch_invariant = server.get("/info").json()["kernel"]["batch_invariant"]
        print("outputs must equal the references" if batch_invariant else "outputs need only be complete")
        requests = clients.generate_requests(rng, min(max(6, seconds // 5), 48))
        cases = [(request, clients.request_non_streaming(server, *request, "127.0.0.1", rng)) for request in requests]
        with ThreadPoolExecutor(CLIENT_COUNT + 1) as pool:
            samples, tasks = pool.submit(sample_until, stop, server), []
            for index in range(CLIENT_COUNT):
                source = f"127.0.0.{1 + index % 3}"
                tasks.append(
                    pool.submit(run_client, stop, server, cases, random.Random(rng.random()), source, batch_invariant)
                )
            try:
                kills = kill_workers(seconds, server, rng)
            finally:
                stop.set()
        results = [task.result() for task in tasks]
        failures = [failure for _, client_failures in results for failure in client_failures]
        failures += check_resource_growth(samples.result()) + check_idle_state(server, descriptors_before)
    return sum((counts for counts, _ in results), kills), failures
