"""The cores and memory that this process can use, within its affinity mask and cgroup limits."""

import os
from pathlib import Path

import psutil


def _read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _list_cgroups(controller: str, root: Path) -> list[Path]:
    """Return the directories of this process's cgroup and its ancestors. In v1, `controller` has its own tree."""
    directories = []
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup = Path(path.lstrip("/"))
            directories += [tree / group for group in (cgroup, *cgroup.parents)]
    return directories


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the number of usable physical cores. Hyperthreads share vector units, so they add no throughput."""
    count: int = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cpu_directory = root / "sys/devices/system/cpu"
        cpus = os.sched_getaffinity(0)
        count = len({_read_text(cpu_directory / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})
    for group in _list_cgroups("cpu", root):
        quota = _read_text(group / "cpu.max").split() or [
            _read_text(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        ]
        if quota[0].isdigit():  # no limit is "max" or -1
            count = min(count, int(quota[0]) // int(quota[1]))
    return max(1, count)


def get_run_queue_seconds(root: Path = Path("/")) -> float:
    """Return the total time that this process's threads have waited for a core. It is 0 except on Linux."""
    lines = (_read_text(path).split() for path in root.glob("proc/self/task/*/schedstat"))
    return sum(int(fields[1]) for fields in lines if fields) / 1e9


def get_free_memory(root: Path = Path("/")) -> int:
    """Return the available memory in bytes, including this process's own resident memory."""
    usage = psutil.Process().memory_info()
    # Linux counts the pages of a mapped file as available already.
    available: int = psutil.virtual_memory().available + usage.rss - getattr(usage, "shared", 0)
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [_read_text(group / name) for group in _list_cgroups("memory", root) for name in names]
    return min([available, *(int(limit) for limit in limits if limit.isdigit())])
