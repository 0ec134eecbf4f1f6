"""/info, /metrics, /openapi.json and the log."""

import re

import jsonschema
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import MODEL


def scrape_metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name.removeprefix("tokenweir_"), *sample.labels.values()): sample.value for sample in samples}


def test_info_and_the_startup_log_line(server):
    info = server.get("/info").json()
    assert info["model"].items() >= {"name": MODEL, "chat_template": True, "thinking": False}.items()
    assert info["kernel"]["threads"] == 1
    assert info["kernel"]["batch_invariant"] is (info["kernel"]["name"] != "stock")
    assert info["limits"].items() >= {"context_length": 4096, "batch": 32, "queue": 256}.items()
    assert info["defaults"].items() >= {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "max_tokens": 200}.items()
    line = re.search("Serving .*", server.read_log())[0]
    assert all(word in line for word in (MODEL, server.url, "4096", "queue 256", f"kernels {info['kernel']['name']}"))


def test_a_generation_updates_the_metrics_and_logs_one_line(server):
    before = scrape_metrics(server)
    response = server.post("/generate", {"prompt": "zebra\nforged line", "max_tokens": 9, "ignore_eos": True})
    usage, after = response.json()["usage"], scrape_metrics(server)
    increases = {key: value - before.get(key, 0) for key, value in after.items()}
    assert increases["generated_tokens_total",] == 9
    assert increases["prompt_tokens_total",] == usage["prompt_tokens"]
    assert increases["cached_tokens_total",] == usage["cached_tokens"]
    assert increases["queue_wait_seconds_count",] == increases["time_to_first_token_seconds_count",] == 1
    assert increases["time_between_tokens_seconds_count",] >= 1
    assert [value for key, value in increases.items() if key[0] == "requests_total" and value] == [1]
    (line,) = [line for line in server.read_log().splitlines() if response.headers["X-Request-Id"] in line]
    assert "route=/generate" in line and "outcome=length" in line and "completion=9" in line
    assert "zebra" not in server.read_log() and "forged" not in server.read_log()


def test_openapi_describes_what_is_validated(server):
    document = server.get("/openapi.json").json()
    assert {"/generate", "/tokenize", "/v1/chat/completions", "/v1/embeddings", "/health"} <= document["paths"].keys()
    schema = document | document["paths"]["/generate"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate({"prompt": "Hi", "temperature": None, "stop": ["a"]}, schema)
    for invalid_body in ({"top_p": 2}, {"nonsense": 1}, {"messages": [{"role": "robot"}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(invalid_body, schema)


def test_the_api_server_loads_no_inference_library(server):
    mapped_paths = " ".join(region.path for region in psutil.Process(server.process.pid).memory_maps())
    assert "/uvloop/" in mapped_paths
    assert not re.findall("/(numpy|numba|llama_cpp|tokenizers|llguidance|markupsafe)/", mapped_paths)
