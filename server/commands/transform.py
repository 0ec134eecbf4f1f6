"""`tokenweir transform`: tokenizer workers convert batches of records to samples, which are written in input order."""

import argparse
import asyncio
import dataclasses
import itertools
import os
import signal
import sys
from collections import deque
from contextlib import AsyncExitStack
from typing import BinaryIO

import uvloop
from msgspec.structs import replace
from tqdm import tqdm

from ..backend.resources import count_usable_cores
from ..errors import RequestError, StartupError
from ..ipc.tokenizer_messages import MAX_SEQ_LEN, TokenizerConfig, TransformBatchRequest, TransformResult
from ..model_factory import create_served_model
from ..models.model_selection import UNQUANTIZED
from ..models.resolver import resolve_model
from ..samples.dataset_io import STDIO_PATH, RecordBatch, WriteLines, open_output, read_batches
from ..samples.scores import SampleScorer, SequenceScore, get_max_score_tokens
from ..serving.engine_client import EngineClient, engine_request_ids, run_to_completion
from ..serving.served_model import ServerState
from ..serving.tokenizer_pool import TokenizerPool
from ..settings import LIST_FLAG_OPTIONS, Settings, make_range_parser, parse_path
from ..settings_files import read_chat_template

# The server's flags that apply here too.
SERVER_SETTING_NAMES = ["path", "chat_template", "sample_types", "threads", "tokenizer_workers", "tokenizer_timeout"]
SERVER_SETTING_NAMES += ["dtype", "batch", "tokens", "low", "kernels", "gpu_layers", "engine_timeout"]  # for --score
# Records per batch.
TEXT_BATCH_SIZE = 1024
SCORE_BATCH_SIZE = 32
MEDIA_BATCH_SIZE = 4
WORKER_ERROR_CODES = ("tokenizer_timeout", "tokenizer_crashed", "tokenizer_memory")


def add_flags(parser: argparse.ArgumentParser) -> None:
    default = TransformBatchRequest("", [])
    add = parser.add_argument
    add("input", type=parse_path, help="JSON lines, one record each; - is standard input")
    add("-o", "--output", type=parse_path, required=True, help="JSON lines, or *.parquet; - is standard output")
    add("--type", required=True, help="plaintext, conversation, dpo, classification, multimodal, or one of your own")
    add(
        "--max-seq-len",
        type=make_range_parser(1, MAX_SEQ_LEN),
        default=default.max_seq_len,
        help="(default: %(default)s)",
    )
    add(
        "--text-keys",
        default=[],
        help="the keys of the text, messages or prompt; the first present is used",
        **LIST_FLAG_OPTIONS,
    )
    add("--label-key", default=default.label_key, help="the key of a record's class label (default: %(default)s)")
    for name, help_text in {
        "zero-placeholders": "write the ids of media placeholders as 0",
        "score": "load the model, and add its log-probability of each sample's labels",
        "skip-bad": "report bad records and continue",
    }.items():
        add(f"--{name}", action="store_true", default=False, help=help_text)


def run_transform(flags: argparse.Namespace, settings: Settings) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP
            # SystemExit unwinds the stack, which deletes the temporary output file.
            signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    if flags.score and not settings.dtype:  # Q8_0 changes a sample's logprob by up to 0.9 nats
        settings = dataclasses.replace(settings, dtype=UNQUANTIZED)
    run = TransformRun(flags, settings)
    input_path, output_path = flags.input, flags.output
    try:
        with sys.stdin.buffer if input_path == STDIO_PATH else input_path.open("rb") as file:
            if output_path.is_file() and os.path.samestat(os.fstat(file.fileno()), output_path.stat()):
                raise StartupError(f"{output_path} is the input. Give the output another name.")
            with open_output(output_path) as write:
                uvloop.run(run.convert_file(file, write))
    except OSError as error:
        raise StartupError(f"{error.filename or output_path}: {error.strerror}.") from None
    except RequestError as error:
        raise StartupError(error.message) from None
    counts = (
        f"records: {run.record_count}, samples: {run.sample_count}, "
        f"truncated: {run.truncated_count}, skipped: {run.skipped_count}"
    )
    print(f"Wrote {output_path} ({counts}).", file=sys.stderr)


class TransformRun:
    """The state of one `tokenweir transform` invocation."""

    def __init__(self, flags: argparse.Namespace, settings: Settings) -> None:
        self.flags, self.settings = flags, settings
        self.record_count = self.sample_count = self.truncated_count = self.skipped_count = 0
        self._engine: EngineClient  # set only for --score
        self._concurrency_limit = asyncio.Semaphore(settings.batch)
        self._base_request = TransformBatchRequest(
            flags.type,
            [],
            max_seq_len=flags.max_seq_len,
            text_keys=flags.text_keys,
            label_key=flags.label_key,
            zero_placeholders=flags.zero_placeholders,
            types_file=str(settings.sample_types or ""),
            media_directory=str(flags.input.absolute().parent),
        )

    async def convert_file(self, file: BinaryIO, write: WriteLines) -> None:
        async with AsyncExitStack() as exit_stack:
            pools = await self._create_pools(exit_stack)
            pending: deque[tuple[RecordBatch, asyncio.Task[TransformResult]]] = deque()
            # On an early exit, cancel the unfinished tasks, and retrieve exceptions so that asyncio does not log them.
            exit_stack.callback(lambda: [task.exception() if task.done() else task.cancel() for _, task in pending])
            input_bytes = os.fstat(file.fileno()).st_size or None
            progress_bar = exit_stack.enter_context(
                tqdm(total=input_bytes, unit="B", unit_scale=True, leave=False, disable=None)
            )

            async def write_oldest() -> None:
                batch, task = pending.popleft()
                write(self._collect_result(batch, await task))
                progress_bar.update(batch.byte_count)

            batch_size = SCORE_BATCH_SIZE if self.flags.score else TEXT_BATCH_SIZE
            if self.flags.type == "multimodal":
                batch_size = MEDIA_BATCH_SIZE
            for batch, pool in zip(read_batches(file, batch_size), itertools.cycle(pools)):
                task = asyncio.create_task(self._convert_batch(pool, batch.first_record_index, batch.records))
                pending.append((batch, task))
                if len(pending) > 2 * len(pools):  # two batches per worker, so that none idles
                    await write_oldest()
            while pending:
                await write_oldest()
        if not self.sample_count:
            raise StartupError(f"{self.flags.input} gives no samples, so nothing was written.")

    async def _create_pools(self, exit_stack: AsyncExitStack) -> list[TokenizerPool]:
        """Create the tokenizer pools, and load the model for --score.

        A pool starts its worker on its first batch, so a small input starts only one worker.
        """
        settings = self.settings
        template = read_chat_template(settings)
        if self.flags.score:
            model = await create_served_model(ServerState(settings), template)
            exit_stack.push_async_exit(model.exit_stack)
            self._engine = model.engine
            self._base_request.max_score_tokens = get_max_score_tokens(self._engine.info, self.flags.type)
            return [model.tokenizer_pool]
        tokenizer_config = TokenizerConfig(resolve_model(settings.path, with_weights=False), chat_template=template)
        pool_count = min(settings.threads or count_usable_cores(), settings.tokenizer_workers)
        pools = [TokenizerPool(tokenizer_config, 1, settings.tokenizer_timeout) for _ in range(pool_count)]
        for pool in pools:
            exit_stack.push_async_callback(pool.close)
        return pools

    async def _convert_batch(
        self, pool: TokenizerPool, first_record_index: int, records: list[bytes]
    ) -> TransformResult:
        try:
            result = await pool.transform_records(
                replace(self._base_request, first_record_index=first_record_index, records=records)
            )
        except RequestError as error:
            if error.code not in WORKER_ERROR_CODES or not records:
                raise
            if len(records) == 1:
                return TransformResult([], [(first_record_index, error.message)])
            half = len(records) // 2  # bisect to isolate the record that caused the failure
            head = await self._convert_batch(pool, first_record_index, records[:half])
            tail = await self._convert_batch(pool, first_record_index + half, records[half:])
            return TransformResult(head.rows + tail.rows, head.record_errors + tail.record_errors)
        if self.flags.score and (self.flags.skip_bad or not result.record_errors):
            scorer = SampleScorer(result.rows, engine_request_ids.__next__)
            await asyncio.gather(*map(self._score_sequence, scorer.sequence_scores))
            for row, line in zip(result.rows, scorer.encode_rows(), strict=True):
                row.json = line
        return result

    async def _score_sequence(self, score: SequenceScore) -> None:
        async with self._concurrency_limit:
            update = await run_to_completion(self._engine, score.request)
        if update.finish_reason == "error":
            raise StartupError(f"Scoring failed: {update.error}")
        score.apply_output(update)

    def _collect_result(self, batch: RecordBatch, result: TransformResult) -> bytes:
        """Report the batch's record errors, update the counters, and return its samples as JSON lines."""
        for index, cause in result.record_errors:
            line_number = batch.line_numbers[index - batch.first_record_index]
            message = f"{self.flags.input}, line {line_number}: {cause}"
            if not self.flags.skip_bad:
                raise StartupError(f"{message} (--skip-bad continues past bad records)")
            tqdm.write(message, file=sys.stderr)
        self.record_count += len(batch.records)
        self.skipped_count += len(result.record_errors)
        self.sample_count += len(result.rows)
        self.truncated_count += sum(row.truncated for row in result.rows)
        return b"\n".join([*(row.json for row in result.rows), b""])
