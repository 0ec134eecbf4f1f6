"""With no --request-timeout, a request ends only when the engine makes no progress."""

import asyncio
from types import SimpleNamespace

import pytest

from server.errors import RequestTimeoutError
from server.serving import request_context
from server.serving.admission import AdmissionQueue
from server.serving.params import RequestOrigin
from server.serving.served_model import ServerState
from server.settings import Settings


@pytest.mark.parametrize(("request_timeout", "expected_steps"), [(None, range(20, 21)), (0.02, range(10))])
def test_progress_postpones_only_the_default_timeout(monkeypatch, request_timeout, expected_steps):
    monkeypatch.setattr(request_context, "STALL_TIMEOUT", 0.02)
    server = ServerState(Settings(request_timeout=request_timeout))
    model = SimpleNamespace(server=server, queue=AdmissionQueue(1, 1), output_count=0)

    async def make_progress_and_stall():
        async with request_context.accept_request(model, RequestOrigin("id", "/route", "client", "")):
            for _ in range(20):
                model.output_count += 1
                await asyncio.sleep(0.005)
            await asyncio.Event().wait()

    with pytest.raises(RequestTimeoutError):
        asyncio.run(make_progress_and_stall())
    assert model.output_count in expected_steps
