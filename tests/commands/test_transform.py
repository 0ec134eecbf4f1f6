import codecs
import io
import json
import re
import signal
import subprocess
import sys
from functools import partial

import pyarrow.parquet
import pytest

from server.errors import StartupError
from server.samples import dataset_io, parquet
from tests import servers
from tests.models.tiny import write_tiny_model
from tests.samples import examples
from tests.samples.examples import CONVERSATIONS, PAIR, SMOLLM, make_conversation, make_image, to_data_url
from tests.samples.workers import REFERENCE, convert_to_samples

TYPES = """
import os

def fragile(record, context):
    if record["text"] == "crash":
        os.abort()
    yield {"input_ids": [1], "labels": [1 // len(record["text"])]}

TYPES = {"fragile": fragile}
"""


@pytest.fixture
def small_model(tmp_path_factory):
    """A model directory with a small tokenizer and no weights, which loads quickly."""
    return examples.write_qwen(tmp_path_factory.mktemp("model"), "qwen2_vl")


def build_command(model, kind, *flags, source="in.jsonl", target="out.jsonl"):
    return [
        sys.executable,
        servers.ROOT / "run.py",
        "transform",
        source,
        "-o",
        target,
        "--type",
        kind,
        "-p",
        model,
        *flags,
    ]


def run_transform(directory, lines, *arguments, **paths):
    (directory / "in.jsonl").write_bytes(lines)
    return subprocess.run(build_command(*arguments, **paths), cwd=directory, capture_output=True, text=True)


def encode_jsonl(*records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records).encode()


def read_jsonl(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_a_bom_crlf_and_blank_lines_change_nothing_and_batches_stay_in_order(tmp_path):
    records = [{"messages": messages} for messages in CONVERSATIONS] + [
        {"messages": make_conversation("a\u2028b", "c\x85d")}
    ]
    records += [{"messages": make_conversation("Q", str(number))} for number in range(2100)]
    saved = codecs.BOM_UTF8 + encode_jsonl(*records).replace(b"\n", b"\r\n \r\n\n").rstrip()
    result = run_transform(tmp_path, saved, SMOLLM, "conversation", "-t", "2")
    assert result.stderr == "Wrote out.jsonl (records: 2107, samples: 2107, truncated: 0, skipped: 0).\n"
    assert read_jsonl(tmp_path / "out.jsonl") == convert_to_samples("conversation", *records)


def test_a_bad_record_stops_with_its_line_and_keeps_the_old_output(tmp_path, small_model):
    (tmp_path / "out.jsonl").write_text("old")
    result = run_transform(
        tmp_path, encode_jsonl({"text": "a"}) * 1500 + b'\n{"text": "cut\n', small_model, "plaintext"
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert result.stderr.startswith("tokenweir: in.jsonl, line 1502: A line must be one whole JSON object.")
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl"}
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_skip_bad_counts_every_kind_of_failure_even_a_crash(tmp_path, small_model):
    (tmp_path / "types.py").write_text(TYPES)
    lines = b'\n{"text": "\xe9"}\n' + encode_jsonl({"text": ""}, {"text": "a"}, {"text": "crash"})
    result = run_transform(
        tmp_path, lines, small_model, "fragile", "--sample-types", "types.py", "--skip-bad", target="-"
    )
    assert re.findall(r"line (\d): .*(UTF-8|ZeroDivision|crashed)", result.stderr) == [
        ("2", "UTF-8"),
        ("3", "ZeroDivision"),
        ("5", "crashed"),
    ]
    assert "records: 4, samples: 1, truncated: 0, skipped: 3" in result.stderr
    assert json.loads(result.stdout)["record"] == 2


def test_the_documented_type_works(tmp_path):
    source = re.search(r"```python\n(.*?)```", (servers.ROOT / "docs/samples.md").read_text(), re.DOTALL)[1]
    (tmp_path / "types.py").write_text(source)
    actual = convert_to_samples("alpaca", {"instruction": "Q", "output": "A"}, types_file=str(tmp_path / "types.py"))
    assert actual == convert_to_samples("conversation", {"messages": make_conversation("Q", "A")})


def test_a_server_with_a_broken_types_file_does_not_start(tmp_path):
    (tmp_path / "types.py").write_text("types = {}")
    flags = [
        "-p",
        write_tiny_model(tmp_path / "tiny.gguf"),
        "--kernels",
        "stock",
        "--sample-types",
        tmp_path / "types.py",
    ]
    result = subprocess.run([sys.executable, "run.py", "--port", "0", *flags], cwd=servers.ROOT, capture_output=True)
    assert result.returncode == 1 and b"Cannot read TYPES from the --sample-types file" in result.stderr


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"target": "./in.jsonl"}, "in.jsonl is the input"),
        ({"target": "nowhere/out.jsonl"}, "nowhere/out.jsonl: No such file"),
        ({}, "in.jsonl gives no samples"),
    ],
)
def test_invalid_paths_and_empty_input_report_one_line_and_write_nothing(tmp_path, small_model, paths, message):
    result = run_transform(tmp_path, b"\n", small_model, "plaintext", **paths)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_writes_as_it_reads_and_a_signal_leaves_no_file(tmp_path, small_model, number):
    arguments = build_command(small_model, "plaintext", "-t", "1", source="-")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    restore_default_handler = partial(
        signal.signal, number, signal.SIG_DFL
    )  # a background test run inherits an ignored SIGINT
    with subprocess.Popen(arguments, cwd=tmp_path, preexec_fn=restore_default_handler, **pipes) as process:
        process.stdin.write(encode_jsonl({"text": "a"}) * 3100)
        process.stdin.flush()
        servers.wait_until(
            lambda: process.poll() is not None or any(path.stat().st_size for path in tmp_path.iterdir())
        )
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (128 + number, b"")
    assert not list(tmp_path.iterdir())


def test_default_scores_are_unquantized_and_match_transformers(tmp_path):
    run_transform(tmp_path, encode_jsonl(PAIR), SMOLLM, "dpo", "--score", "-t", "1", "--tokens", "256")
    for side in ("chosen", "rejected"):
        assert read_jsonl(tmp_path / "out.jsonl")[0][f"{side}_logprob"] == pytest.approx(
            REFERENCE["scores"][side], abs=0.02
        )


def test_an_image_is_scored_as_transformers_scores_it(tmp_path):
    examples.draw_disc().save(tmp_path / "disc.png")
    lines = encode_jsonl({"messages": make_conversation(*examples.ABOUT_DISC), "videos": [["disc.png"]]})
    flags = ["--score", "--zero-placeholders", "-t", "1", "--tokens", "256"]
    result = run_transform(tmp_path, lines, examples.SMOLVLM, "multimodal", *flags)
    assert result.returncode == 0, result.stderr
    assert read_jsonl(tmp_path / "out.jsonl")[0]["logprob"] == pytest.approx(REFERENCE["scores"]["image"], abs=0.05)


def test_image_paths_are_relative_to_the_input_and_parquet_holds_the_same_samples(tmp_path, small_model):
    make_image(50, 90).save(tmp_path / "a.png")
    lines = encode_jsonl(
        {"messages": make_conversation("Q", "A")}, {"messages": make_conversation("Q", "A"), "images": ["a.png"]}
    )
    run_transform(tmp_path, lines, small_model, "multimodal", target="out.parquet")
    equivalent_records = [
        {"messages": make_conversation("Q", "A"), "images": images}
        for images in ([], [to_data_url(make_image(50, 90))])
    ]
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == convert_to_samples(
        "multimodal", *equivalent_records, model=small_model
    )


def test_parquet_accepts_columns_that_start_empty_and_rejects_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1)
    rows = [{"image_grids": [], "perplexity": None}, {"image_grids": [[1, 2, 3]], "perplexity": 2.5}]
    with dataset_io.open_output(tmp_path / "a.parquet") as write:
        write(encode_jsonl(rows[0]))
        write(encode_jsonl(rows[1]))
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist() == rows
    with pytest.raises(StartupError, match="same fields"), dataset_io.open_output(tmp_path / "b.parquet") as write:
        write(encode_jsonl({"a": 1}))
        write(encode_jsonl({"b": 1}))
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_a_line_over_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(dataset_io, "MAX_LINE_BYTES", 10)
    with pytest.raises(StartupError, match="Line 2 is longer"):
        list(dataset_io.read_batches(io.BytesIO(b"{}\n" + b" " * 11), 5))
