import os
from types import SimpleNamespace

import psutil
import pytest

from server.backend import resources
from server.engine.startup import choose_kv_cache_tokens
from server.ipc.engine_messages import EngineConfig

GIB = 1 << 30
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/elsewhere\n0::/"


@pytest.fixture
def write_sysfs(tmp_path, monkeypatch):
    """Return a function that writes the /sys and /proc files of a host with 8 cores, 16 hyperthreads and 64 GiB."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def write(membership, settings):
        files = {f"sys/fs/cgroup/{name}": text for name, text in settings.items()}
        files |= {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": n % 8 for n in range(16)}
        for name, text in (files | {"proc/self/cgroup": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("membership", "settings", "expected"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "1200000 100000"}, 8),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 100000"}, 3),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "100000 50000"}, 2),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),  # as a container sees its own group
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": 300000, "cpu/docker/abc/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_cores_are_physical_and_within_every_quota(write_sysfs, membership, settings, expected):
    assert resources.count_usable_cores(write_sysfs(membership, settings)) == expected


@pytest.mark.parametrize(("allowed", "expected"), [({0, 8}, 1), ({0, 1, 9}, 2), ({20, 21, 22}, 3)])
def test_cores_follow_the_affinity(write_sysfs, monkeypatch, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    assert resources.count_usable_cores(write_sysfs("0::/", {})) == expected


@pytest.mark.parametrize(
    ("membership", "settings", "expected"),
    [
        ("0::/a/b", {"a/memory.max": 2 * GIB, "a/b/memory.max": "max"}, 2),
        ("0::/a", {"a/memory.max": 4 * GIB, "a/memory.high": 3 * GIB}, 3),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/docker/abc/memory.limit_in_bytes": GIB}, 1),
    ],
)
def test_memory_is_within_every_limit(write_sysfs, membership, settings, expected):
    assert resources.get_free_memory(write_sysfs(membership, settings)) == expected * GIB


def test_with_no_limit_what_this_process_holds_counts_as_free(write_sysfs):
    assert 64 * GIB < resources.get_free_memory(write_sysfs("0::/", {"memory.max": "max"})) < 80 * GIB


@pytest.mark.parametrize(
    ("free_gib", "context_length", "options", "expected"),
    [
        (64, 8192, {}, 16384),
        (64, 8192, {"max_sequences": 1}, 8192),
        (64, 131072, {}, 32768),
        (64, 131072, {"low_memory": True}, 4096),
        (5, 131072, {}, 4096),  # half of the one GiB that the weights leave
        (5, 131072, {"engines_per_host": 2}, 2048),
        (3, 131072, {}, 1024),
    ],
)
def test_the_default_cache_fits_the_model_and_the_memory(free_gib, context_length, options, expected):
    model = SimpleNamespace(trained_context_length=context_length, size_bytes=4 * GIB, kv_bytes_per_token=128 << 10)
    assert choose_kv_cache_tokens(model, EngineConfig([], **options), free_gib * GIB) == expected
