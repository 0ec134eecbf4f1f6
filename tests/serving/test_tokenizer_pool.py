"""The tokenizer pool, with real worker processes: fairness, timeouts, crashes and startup failures."""

import asyncio
import json
import shutil
import subprocess
import sys

import psutil
import pytest
import uvloop

from server.errors import RequestError, StartupError
from server.http.http_errors import get_error_status
from server.ipc.channel import ChildProcess
from server.ipc.model_files import ModelFiles
from server.ipc.tokenizer_messages import (
    ChatPromptRequest,
    EmbeddingInputsRequest,
    RawPromptRequest,
    TokenizerConfig,
    TokenizeTextRequest,
    TransformBatchRequest,
)
from server.serving import tokenizer_pool as pool_module
from server.serving.tokenizer_pool import TokenizerPool
from tests.models.tiny import write_tiny_model
from tests.tokenization.samples import make_user_turn
from tests.tokenization.vocabularies import build_chat_prompt, get_model_files

HELLO_REQUEST = ChatPromptRequest([make_user_turn("Hello")])
HANGING_REQUEST = ChatPromptRequest(
    [make_user_turn("Hello")], chat_template="{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3
)


@pytest.fixture
def workers(monkeypatch):
    """Every worker process that the test has started."""
    started, spawn = [], ChildProcess.spawn.__func__

    async def spawn_and_record(cls, *arguments):
        child = await spawn(cls, *arguments)
        started.append(child.process)
        return child

    monkeypatch.setattr(ChildProcess, "spawn", classmethod(spawn_and_record))
    yield started
    assert all(process.returncode is not None for process in started)


def run_with_pool(check_pool, config=None, **options):
    async def main():
        pool = TokenizerPool(config or TokenizerConfig(get_model_files("byte-level")), **options)
        try:
            await pool.start()
            await check_pool(pool)
        finally:
            await pool.close()

    uvloop.run(main())


async def expect_error(request):
    with pytest.raises(RequestError) as raised:
        await request
    return raised.value


def test_short_prompts_share_one_worker_and_each_gets_its_own_response(workers, monkeypatch):
    monkeypatch.setattr(pool_module, "SLOW_REQUEST_SECONDS", 60)

    async def check_pool(pool):
        prompts = await asyncio.gather(
            *(pool.build_prompt(ChatPromptRequest([make_user_turn(str(n))])) for n in range(200))
        )
        assert prompts == [build_chat_prompt([make_user_turn(str(n))]) for n in range(200)]
        assert (len(pool.info.pieces), pool.info.has_chat_template) == (49152, True)
        assert len(workers) == 1

    run_with_pool(check_pool)


def test_a_backlog_delays_neither_another_client_nor_another_request_type():
    async def check_pool(pool):
        completed = []

        async def record_completion(name, request):
            await request
            completed.append(name)

        backlog = [record_completion(n, pool.request_json(TokenizeTextRequest("text"), "busy")) for n in range(50)]
        others = (
            record_completion("client", pool.request_json(TokenizeTextRequest("text"), "other")),
            record_completion("kind", pool.build_prompt(HELLO_REQUEST, "busy")),
        )
        await asyncio.gather(*backlog, *others)
        assert completed == [0, "client", "kind", *range(1, 50)]

    run_with_pool(check_pool, workers=1)


def test_a_hung_worker_is_replaced_and_only_its_own_request_fails(workers):
    async def check_pool(pool):
        pool._timeout = 2
        error, prompt = await asyncio.gather(
            expect_error(pool.build_prompt(HANGING_REQUEST)), pool.build_prompt(HELLO_REQUEST)
        )
        assert (get_error_status(error), error.code, "2 seconds" in error.message) == (504, "tokenizer_timeout", True)
        assert (prompt, pool.restart_count, len(workers)) == (build_chat_prompt([make_user_turn("Hello")]), 1, 2)

    run_with_pool(check_pool, workers=1)


def test_a_slow_request_blocks_no_other_and_cancelling_it_kills_its_worker(workers, monkeypatch):
    monkeypatch.setattr(pool_module, "EXTRA_WORKER_TTL_SECONDS", 0.5)

    async def check_pool(pool):
        hung = asyncio.create_task(pool.build_prompt(HANGING_REQUEST))
        await asyncio.sleep(0)
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens and not hung.done()
        assert workers[0].returncode is None
        await workers[1].wait()  # the extra worker exits once it is idle
        hung.cancel()
        await workers[0].wait()
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens

    run_with_pool(check_pool, timeout=300)


def test_a_worker_that_exited_while_idle_fails_no_request(workers):
    async def check_pool(pool):
        workers[0].kill()
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens
        assert pool.restart_count == 1

    run_with_pool(check_pool)


def test_only_the_request_that_crashes_its_worker_twice_fails(workers):
    async def check_pool(pool):
        failing = asyncio.create_task(expect_error(pool.build_prompt(HANGING_REQUEST)))
        for index in range(2):
            while len(workers) <= index or not any(child.process is workers[index] for child in pool._slow_workers):
                await asyncio.sleep(0.01)
            workers[index].kill()
        assert (await failing).code == "tokenizer_crashed"
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens

    run_with_pool(check_pool)


def test_a_request_that_exceeds_the_memory_limit_is_rejected():
    async def check_pool(pool):
        error = await expect_error(
            pool.build_prompt(
                ChatPromptRequest([make_user_turn("Hi")], chat_template="{{ messages[0].content * 10**9 }}")
            )
        )
        assert error.code == "tokenizer_memory"
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens

    run_with_pool(check_pool)


def test_the_largest_body_is_tokenized_and_its_memory_is_released(workers):
    async def check_pool(pool):
        assert json.loads(await pool.request_json(TokenizeTextRequest("1 " * (4 << 20))))["count"] == 8 << 20
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens
        assert psutil.Process(workers[-1].pid).memory_info().rss < 200 << 20
        assert pool.restart_count == 0

    run_with_pool(check_pool)


def test_unserializable_values_are_rejected_and_the_next_request_succeeds():
    nested_list = []
    for _ in range(5000):
        nested_list = [nested_list]
    invalid_requests = [
        RawPromptRequest("\ud800"),
        RawPromptRequest([1 << 70]),
        ChatPromptRequest([make_user_turn("Hi")], template_kwargs={"deep": nested_list}),
        ChatPromptRequest(
            [make_user_turn("Hi"), {"role": "assistant", "tool_calls": [{"function": {"arguments": "[" * 5000}}]}]
        ),
    ]

    async def check_pool(pool):
        assert [get_error_status(await expect_error(pool.build_prompt(request))) for request in invalid_requests] == [
            400
        ] * len(invalid_requests)
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens and pool.restart_count == 0

    run_with_pool(check_pool)


def test_a_long_run_of_one_class_is_tokenized_where_llama_cpp_recurses():
    async def check_pool(pool):
        for text in ("ab" * 50_000, "!?" * 50_000, " " * 100_000):
            assert json.loads(await pool.request_json(TokenizeTextRequest(text)))["count"] > 1000
        assert (await expect_error(pool.build_prompt(HELLO_REQUEST))).code == "no_chat_template"

    run_with_pool(check_pool, TokenizerConfig(get_model_files("deepseek-coder")))


def test_a_template_file_and_an_embedding_model_are_used():
    async def check_pool(pool):
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens == [19556]
        assert (await pool.tokenize_embedding_inputs(EmbeddingInputsRequest(["Hello"], 9))).inputs == [[101, 7592, 102]]

    run_with_pool(
        check_pool,
        TokenizerConfig(get_model_files("byte-level"), get_model_files("wordpiece"), "{{ messages[0].content }}"),
    )


def test_startup_retries_three_times_and_then_reports_the_cause(workers, tmp_path):
    (tmp_path / "broken.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match="cannot read a vocabulary"):
        run_with_pool(None, TokenizerConfig(ModelFiles("broken", [str(tmp_path / "broken.gguf")])))
    assert len(workers) == 4


def test_a_corrupt_config_file_fails_only_its_request_and_reveals_no_path(workers, tmp_path):
    async def check_pool(pool):
        with pytest.raises(RequestError, match=r"^The model's preprocessor_config.json is not valid JSON\.$"):
            await pool.transform_records(
                TransformBatchRequest("multimodal", [json.dumps({"messages": [make_user_turn("Hello")]}).encode()])
            )
        assert (await pool.build_prompt(HELLO_REQUEST)).tokens and len(workers) == 1

    source = get_model_files("byte-level")
    shutil.copytree(
        source.config_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    (tmp_path / "preprocessor_config.json").write_text("{")
    run_with_pool(check_pool, TokenizerConfig(ModelFiles("damaged", source.shards, str(tmp_path))))


def test_an_extra_worker_never_responds_from_a_replaced_tokenizer(workers, tmp_path):
    async def check_pool(pool):
        slow_task = asyncio.create_task(pool.build_prompt(HANGING_REQUEST))
        await asyncio.sleep(0)
        write_tiny_model(path, vocabulary_size=512)
        error = await expect_error(pool.request_json(TokenizeTextRequest("Hello")))
        assert (get_error_status(error), error.code, len(workers)) == (503, "engine_failed", 2)
        slow_task.cancel()

    path = write_tiny_model(tmp_path / "tiny.gguf")
    run_with_pool(check_pool, TokenizerConfig(ModelFiles("tiny", [str(path)])))


def test_closing_fails_running_and_queued_requests(workers):
    async def check_pool(pool):
        tasks = [
            asyncio.create_task(expect_error(pool.build_prompt(request)))
            for request in (HANGING_REQUEST, HELLO_REQUEST)
        ]
        await asyncio.sleep(0.01)
        await pool.close()
        assert [error.code for error in await asyncio.gather(*tasks)] == ["shutting_down"] * 2

    run_with_pool(check_pool, workers=1)


def test_the_api_server_side_imports_no_heavy_library():
    heavy = {"numpy", "llama_cpp", "tokenizers", "jinja2", "llguidance"}
    code = "import sys, server.serving.tokenizer_pool, server.output.output_processor; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
