from contextlib import closing

import gguf

from server.engine.fair_queue import FairQueue
from server.engine.runners.pooling import PoolingRunner
from server.ipc.engine_messages import EngineEmbedRequest
from tests.engine.driver import POOLING_CONFIG, make_tokens, open_model
from tests.models.tiny import write_tiny_model


def test_groups_are_served_in_round_robin_and_each_in_order():
    queue = FairQueue()
    for request_id, group_id in enumerate([7, 7, 7, 7, 0, 0, 3, 9]):
        queue.push(request_id, group_id, request_id)
    for request_id in (1, 7, 7, 99):
        queue.discard(request_id)
    assert [(queue.peek(), queue.pop()) for _ in range(len(queue))] == [(n, n) for n in (0, 4, 6, 2, 5, 3)]
    assert not queue


def test_a_short_input_is_embedded_within_two_steps_behind_long_inputs_of_another_request(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf", "gemma-embedding", pooling=gguf.PoolingType.MEAN)
    with (
        open_model(path) as model,
        closing(model.create_context(POOLING_CONFIG)) as context,
    ):
        runner = PoolingRunner(context)
        for request_id in range(32):
            runner.submit(EngineEmbedRequest(request_id, make_tokens(request_id, 128), group_id=1))
        runner.step()
        runner.submit(EngineEmbedRequest(32, [5], group_id=2))
        while runner.has_requests:
            runner.step()
        assert [output.id for output in runner.take_outputs()] == [0, 1, 32, *range(2, 32)]
