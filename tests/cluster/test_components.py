"""Cluster components that run without Ray: routing, queue resizing, output buffers and flags."""

import asyncio
import random
import subprocess
import sys
from collections import Counter

import pytest

from server.cli import read_settings
from server.cluster import output_buffer
from server.cluster.affinity import BLOCK_TOKENS, PrefixIndex, compute_block_hashes
from server.cluster.cluster_client import validate_cluster_flags
from server.cluster.replica_registry import ReplicaRegistry, RoutedRequest
from server.errors import RequestError, StartupError
from server.ipc.engine_messages import CanvasState, EngineInfo, EngineOutput, EngineStats, TokenLogprob
from server.serving.admission import AdmissionQueue, QueuedTask
from tests import servers

LONG_PROMPT = list(range(10 * BLOCK_TOKENS))


def make_engine_info(tokens=4096):
    return EngineInfo(tokens, tokens, "stock", "", 1, 0, 0, 0)


def make_registry(max_sequences=32, **replicas):
    registry = ReplicaRegistry()
    registry.max_sequences = max_sequences
    registry.update(replicas or {"a": make_engine_info(), "b": make_engine_info()})
    return registry


def route_request(registry, prompt, cache_salt="", keep_running=True):
    request = RoutedRequest(len(registry.requests), len(prompt), compute_block_hashes(prompt, cache_salt))
    if keep_running:
        registry.requests[request.id] = request
    registry.assign_request(request, registry.rank_for_request(request)[0])
    return request.replica_id


@pytest.mark.parametrize(("max_sequences", "affinity_count"), [(32, 3), (2, 2), (1, 1)])
def test_prefix_affinity_holds_up_to_the_load_limit(max_sequences, affinity_count):
    registry = make_registry(max_sequences)
    first, *others = [route_request(registry, [*LONG_PROMPT, n]) for n in range(affinity_count + 1)]
    assert [replica_id == first for replica_id in others] == [True] * (affinity_count - 1) + [False]


def test_prefix_affinity_does_not_cross_cache_salts():
    registry = make_registry()
    assert route_request(registry, LONG_PROMPT, "one salt") != route_request(registry, LONG_PROMPT, "another")


def test_a_templates_first_tokens_do_not_unbalance_the_load():
    registry = make_registry()
    replica_ids = [route_request(registry, LONG_PROMPT[: BLOCK_TOKENS + 8] + [n] * 50) for n in range(4)]
    assert set(replica_ids[:2]) == set(replica_ids[2:]) == {"a", "b"}


def test_an_idle_cluster_balances_new_prompts_and_routes_continuations_back():
    registry, prompts = make_registry(), [[n, *LONG_PROMPT] for n in range(6)]
    replica_ids = [route_request(registry, prompt, keep_running=False) for prompt in prompts]
    assert Counter(replica_ids) == {"a": 3, "b": 3}
    assert [
        route_request(registry, prompt + LONG_PROMPT, keep_running=False) for prompt in prompts[::-1]
    ] == replica_ids[::-1]


def test_the_prefix_index_is_bounded_and_evicts_the_oldest_prompt_from_its_end():
    index, (old, new) = (
        PrefixIndex(15 * BLOCK_TOKENS),
        (compute_block_hashes(LONG_PROMPT, cache_salt) for cache_salt in "xy"),
    )
    index.add(old)
    index.add(new)
    assert (len(index), index.count_matching_blocks(old), index.count_matching_blocks(new)) == (15, 5, 10)


def test_unequal_replicas_give_the_smallest_context_and_long_prompts_avoid_it():
    registry = make_registry(small=make_engine_info(64), large=make_engine_info())
    assert (registry.aggregate_info().context_length, registry.aggregate_info().kv_cache_tokens) == (64, 4160)
    assert {route_request(registry, [n, *LONG_PROMPT]) for n in range(5)} == {"large"}


def test_counters_stay_monotonic_when_a_replica_is_removed():
    registry = make_registry()
    for replica in registry.replicas.values():
        replica.stats = EngineStats(kv_used=1, kv_cached=2, draft_token_count=3, accepted_draft_count=4)
    registry.update({"a": make_engine_info()})
    assert registry.aggregate_stats() == EngineStats(
        kv_used=1, kv_cached=2, draft_token_count=6, accepted_draft_count=8
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_resized_queue_keeps_its_limits_and_leaks_no_capacity(seed):
    rng, queue, running, entries = random.Random(seed), AdmissionQueue(2, 3), {}, []

    def make_task(entry):
        task = QueuedTask(start=lambda: running.update({task: entry}), stop=lambda: running.pop(task))
        return task

    for _ in range(400):
        previous_count = len(running)
        if (action := rng.random()) < 0.1:
            queue.set_concurrency_limit(rng.choice([2, 4, 8]))
        elif action < 0.4:
            try:
                entries.append(entry := queue.admit(rng.choice("ab"), task_count := rng.choice([1, 1, 6])))
            except RequestError:
                assert queue.running_count >= queue.concurrency_limit
            else:
                queue.enqueue(entry, [make_task(entry) for _ in range(task_count)])
        elif running:
            task = rng.choice(list(running))
            queue.finish_task(running[task], task)
            previous_count -= 1
        # Lowering the limit stops no task, but the running count must not grow above it.
        assert queue.running_count == len(running) <= max(queue.concurrency_limit, previous_count)
        unfinished_count = sum(admitted.unfinished_count for admitted in entries)
        assert queue.waiting_count >= 0 and queue.running_count >= min(queue.concurrency_limit, unfinished_count)
    while running:
        task = next(reversed(running))
        queue.finish_task(running[task], task)
    assert (queue.running_count, queue.waiting_count) == (0, 0)


def test_an_expired_lease_aborts_the_requests_with_unread_outputs(monkeypatch):
    async def run_scenario():
        expired, loop = asyncio.Event(), asyncio.get_running_loop()
        buffer = output_buffer.OutputBuffer(expired.set)
        buffer.completion_futures = {1: loop.create_future(), 2: loop.create_future()}
        buffer.put(1, EngineOutput(71, finish_reason="stop"))
        assert buffer.drain() == [EngineOutput(1, finish_reason="stop")]
        buffer.put(2, EngineOutput(72, finish_reason="stop"))
        await expired.wait()
        return [future.result() for future in buffer.completion_futures.values()]

    monkeypatch.setattr(output_buffer, "LEASE_SECONDS", 0)
    assert asyncio.run(run_scenario()) == [True, False]


def test_buffered_tokens_are_coalesced_but_canvases_are_not():
    async def run_scenario():
        buffer = output_buffer.OutputBuffer(list)
        for step in range(3):
            buffer.put(1, EngineOutput(71, [step], [TokenLogprob(-step, [])], cached_token_count=9 - step))
            buffer.put(2, EngineOutput(72, [step], canvas=CanvasState(step, [], 0)))
        first = buffer.drain()
        buffer.put(1, EngineOutput(71, [3]))
        return first, buffer.drain()

    (coalesced, *canvases), later = asyncio.run(run_scenario())
    assert coalesced == EngineOutput(1, [0, 1, 2], [TokenLogprob(-step, []) for step in range(3)], cached_token_count=9)
    assert [output.canvas.step for output in canvases] == [0, 1, 2] and later == [EngineOutput(1, [3])]


def test_replicas_is_a_number_or_a_range():
    assert read_settings(["--replicas", "3"], {}).replicas == (3, 3)
    assert read_settings([], {"TOKENWEIR_REPLICAS": "2:8"}).replicas == (2, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas 0:2", "'0' is not a whole number from 1"),
        ("--replicas 2:", "'' is not a whole number"),
        ("--replicas 3:2", "MIN above its MAX"),
        ("--ray-address auto", "need --replicas"),
        ("--replicas 2 --ray-address ray://127.0.0.1:1", "HOST:PORT"),
        ("--replicas 2 --gpu-layers 9 --replica-gpus 0", "--replica-gpus above 0"),
        ("--replicas 2 --replica-gpus 1.5", "whole number, or less than 1"),
    ],
)
def test_the_error_for_an_invalid_flag_states_the_cause(flags, message):
    with pytest.raises(StartupError, match=message):
        validate_cluster_flags(read_settings(flags.split(), {}))


def test_without_ray_the_error_gives_the_install_command():
    program = "import sys; sys.modules['ray'] = None; from server.cli import main; main()"
    command = [sys.executable, "-c", program, "--port", "0", "--replicas", "2"]
    result = subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and result.stderr.endswith("pip install '.[ray]' in tokenweir's clone\n")
