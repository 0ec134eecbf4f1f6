"""Spawns child processes, and exchanges length-prefixed MessagePack messages with each over a socket pair."""

import asyncio
import contextlib
import ctypes
import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Mapping
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec

Incoming = TypeVar("Incoming")
FRAME_HEADER = struct.Struct("<I")
PR_SET_PDEATHSIG = 1


def get_worker_module(name: str) -> str:
    """Return the absolute name of a module in `workers/`. The root package is `server` or, installed, `tokenweir`."""
    return resolve_name(f"..workers.{name}", __package__)


def encode_frame(message: msgspec.Struct) -> bytearray:
    data = bytearray(FRAME_HEADER.size)
    _encoder.encode_into(message, data, FRAME_HEADER.size)
    FRAME_HEADER.pack_into(data, 0, len(data) - FRAME_HEADER.size)
    return data


_encoder = msgspec.msgpack.Encoder()


def trim_heap() -> None:
    """Return freed heap memory to the operating system, which glibc does not do by itself."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def disable_core_dumps() -> None:
    """Keep prompts out of core dumps, in this process and all its descendants: both settings survive fork and exec.

    PR_SET_DUMPABLE does not survive exec, and it would also deny this user's monitoring tools access to /proc/PID.
    """
    # Linux ignores a limit of 0 when core_pattern is a pipe, but aborts the dump at exactly 1. No core file fits in 1.
    limit = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0  # a hard limit cannot be raised
    resource.setrlimit(resource.RLIMIT_CORE, (limit, limit))
    # Excludes all memory from a dump that the limit does not prevent, such as one to a socket. Only Linux has the file.
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")


class ChildProcess(Generic[Incoming]):
    """The parent's end of the channel."""

    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        message_type: Any,
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(message_type)

    @classmethod
    async def spawn(cls, module: str, message_type: Any, environment: Mapping[str, str] | None = None) -> Self:
        """Run a module of `workers/`, such as "engine_worker", that sends messages of `message_type`."""
        parent_socket, child_socket = socket.socketpair()
        python_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with child_socket:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", get_worker_module(module), str(child_socket.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                # Idle BLAS threads would compete with the engine's threads for cores.
                env={
                    **(environment or {}),
                    **os.environ,
                    "OPENBLAS_NUM_THREADS": "1",
                    "PYTHONPATH": ":".join(python_path),
                },
            )
        return cls(process, *await asyncio.open_unix_connection(sock=parent_socket, limit=1 << 20), message_type)

    def send(self, message: msgspec.Struct) -> None:
        """Write `message` without blocking. If the child has exited, `receive` reports it."""
        if not self._writer.is_closing():
            self._writer.write(encode_frame(message))

    async def receive(self) -> Incoming:
        """Return the next message, or raise EOFError if the child has exited."""
        try:
            (length,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except OSError as error:
            raise EOFError from error

    async def kill(self) -> int:
        """Kill the child if it is running, and return its exit status, which is negative for a signal."""
        self._writer.close()
        if self.process.returncode is None:
            self.process.kill()
        return await self.process.wait()


class ParentChannel(Generic[Incoming]):
    """The child's end of the channel. The child exits when its parent does."""

    def __init__(self, message_type: Any) -> None:
        # Ctrl-C and systemd signal the whole process group, but the API server must drain its requests first.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if sys.platform == "linux":  # works even while the child is blocked in native code
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self.socket.setblocking(True)
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(message_type)

    def send(self, message: msgspec.Struct) -> None:
        try:
            self.socket.sendall(encode_frame(message))
        except OSError:
            os._exit(0)

    def receive(self) -> Incoming:
        (length,) = FRAME_HEADER.unpack(self._read_exactly(FRAME_HEADER.size))
        return self._decoder.decode(self._read_exactly(length))

    def _read_exactly(self, length: int) -> bytes:
        try:
            data = self.socket.recv(length, socket.MSG_WAITALL)
            while data and len(data) < length and (chunk := self.socket.recv(length - len(data), socket.MSG_WAITALL)):
                data += chunk
        except OSError:
            data = b""
        if len(data) < length:
            os._exit(0)
        return data
