"""No process writes its memory, which holds prompts, to a core dump."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests import servers
from tests.models.tiny import write_tiny_model

# As after `ulimit -c unlimited`.
ENABLE_CORE_DUMPS = "from resource import *; setrlimit(RLIMIT_CORE, [getrlimit(RLIMIT_CORE)[1]] * 2); "
MAIN = ENABLE_CORE_DUMPS + "from server.cli import main; main()"


def assert_core_dumps_disabled(process):
    """A limit of 1 byte stops a dump to a file or a pipe, and the filter empties any other."""
    expected_limit = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    assert process.rlimit(psutil.RLIMIT_CORE) == (expected_limit, expected_limit)
    assert int(Path(f"/proc/{process.pid}/coredump_filter").read_text(), 16) == 0


def test_no_server_process_dumps_core(tmp_path):
    model, env = write_tiny_model(tmp_path / "tiny.gguf"), {"PYTHONPATH": str(servers.ROOT)}
    with servers.start_server("--kernels", "stock", model=model, program=("-c", MAIN), cwd=tmp_path, env=env) as server:
        children = server.find_children()
        assert len(children) == 2
        for process in (psutil.Process(server.process.pid), *children):
            assert_core_dumps_disabled(process)
        server.find_children("engine")[0].send_signal(signal.SIGABRT)
        server.wait_until(lambda: server.get_load()["restarts"])
        server.process.send_signal(signal.SIGABRT)
        assert server.process.wait(60) == -signal.SIGABRT
    assert list(tmp_path.iterdir()) == [model]


def test_transform_does_not_dump_core(tmp_path):
    arguments = ["transform", "-", "-o", "-", "--type", "plaintext", "-p", write_tiny_model(tmp_path / "tiny.gguf")]
    with subprocess.Popen([sys.executable, "-c", MAIN, *arguments], cwd=servers.ROOT, stdin=subprocess.PIPE) as child:
        try:
            process = psutil.Process(child.pid)
            servers.wait_until(
                lambda: any("eventpoll" in str(fd.resolve()) for fd in Path(f"/proc/{child.pid}/fd").iterdir())
            )
            assert_core_dumps_disabled(process)
        finally:
            child.kill()


@pytest.mark.parametrize("hard_limit", [0, resource.getrlimit(resource.RLIMIT_CORE)[1]])
def test_any_descendant_such_as_the_converter_inherits_the_settings(hard_limit):
    program = (
        f"import resource, subprocess; resource.setrlimit(resource.RLIMIT_CORE, ({hard_limit}, {hard_limit})); "
        "from server.ipc.channel import disable_core_dumps; disable_core_dumps(); "
        "subprocess.run(['cat', '/proc/self/coredump_filter', '/proc/self/limits'], start_new_session=True)"
    )
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=servers.ROOT, text=True).splitlines()
    (limit_line,) = [line for line in lines if "core file" in line]
    assert int(lines[0], 16) == 0 and limit_line.split()[4:6] == ["1" if hard_limit else "0"] * 2
