"""Flags, environment variables and startup."""

import dataclasses
import json
import re
import socket
import ssl
import subprocess
import sys
import urllib.request
from types import SimpleNamespace

import pytest

from server import app
from server.cli import build_parser, read_settings
from server.errors import StartupError
from server.serving.model_registry import ModelRegistry
from server.serving.served_model import ServerState
from server.settings import Settings
from tests import servers
from tests.http.certificates import make_certificate
from tests.models.tiny import write_tiny_model
from tests.serving import scripted_engine


def run_server(*flags):
    command = [sys.executable, "run.py", "--port", "0", *map(str, flags)]
    return subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True, timeout=120)


def test_default_settings():
    settings = read_settings([], {})
    assert (settings.path, settings.host, settings.port) == ("HuggingFaceTB/SmolLM2-360M-Instruct", "localhost", 8080)
    assert (settings.batch, settings.queue, settings.kernels, settings.low) == (32, 256, "auto", False)
    assert (settings.request_timeout, settings.tokenizer_timeout, settings.queue_per_client) == (None, 60, None)


def test_a_flag_overrides_its_environment_variable():
    variables = {"BATCH": "4", "QUEUE": " 5 ", "LOW": "True", "NO_AUTH": "0", "API_KEY": "-a, b", "TOKENS": ""}
    environment = {f"TOKENWEIR_{name}": value for name, value in variables.items()} | {"TOKENWEIR_ALLOW_HOST": "x"}
    settings = read_settings(["--batch", "8", "--allow-host", "y", "--allow-host", "z"], environment)
    assert settings == Settings(batch=8, queue=5, low=True, api_key=["-a", "b"], allow_host=["y", "z"])


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--batch", "257"], {}, "--batch: '257' is not a whole number from 1 to 256"),
        (["--tokenizer-timeout", "nan"], {}, "from 5 to 300"),
        (["--api-key", ""], {}, "--api-key: the value is empty"),
        ([], {"TOKENWEIR_KERNELS": "fast"}, "TOKENWEIR_KERNELS: invalid choice"),
        ([], {"TOKENWEIR_LOW": "maybe"}, "TOKENWEIR_LOW: 'maybe' is not one of"),
    ],
)
def test_the_error_for_an_invalid_setting_names_it(flags, variables, message):
    with pytest.raises(StartupError, match=message):
        read_settings(flags, variables)


def test_the_documented_flag_table_has_each_flag_once_with_its_default():
    table = (servers.ROOT / "docs" / "api.md").read_text().partition("## Flags")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`-.*?) \| .* \| (.*) \|$", table, re.MULTILINE)
    documented = [(flag, default) for flags, default in rows for flag in re.findall(r"`(-[-a-z]+)`", flags)]
    parsed = [flag for action in build_parser()._actions for flag in action.option_strings]
    assert sorted(flag for flag, _ in documented) == sorted(parsed)
    for setting in dataclasses.fields(Settings):
        if setting.default is not None:
            expected = "off" if setting.default is False else str(setting.default).removesuffix(".0")
            documented_default = dict(documented)["--" + setting.name.replace("_", "-")]
            assert expected in re.findall(r"[-./\w]+", documented_default.replace(",", "")), setting.name


def test_a_port_in_use_is_a_one_line_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run_server("--port", listener.getsockname()[1])
    assert result.returncode == 1 and re.fullmatch(r"tokenweir: Cannot listen .* in use.*\n", result.stderr)


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["-p", "./absent.gguf"], "absent.gguf"),
        (["--chat-template", "absent.jinja"], "--chat-template absent.jinja"),
        (["--api-key-file", "/dev/null"], "holds no keys"),
        (["--api-key", "a", "--no-auth"], "--no-auth"),
        (["--tls-key", "key.pem"], "--tls-cert"),
    ],
)
def test_a_startup_failure_is_a_one_line_error(flags, expected_text):
    result = run_server(*flags)
    lines = [line for line in result.stderr.splitlines() if "Listening on" not in line]
    assert result.returncode == 1 and len(lines) == 1 and expected_text in lines[0]


@pytest.mark.parametrize("no_auth", [False, True])
@pytest.mark.parametrize("exposure", [{"host": "0.0.0.0"}, {"allow_host": ["chat.example.com"]}])
def test_a_remotely_reachable_server_generates_an_api_key(monkeypatch, capsys, exposure, no_auth):
    generated_keys = []
    monkeypatch.setattr(
        app,
        "create_listeners",
        lambda *address: [
            SimpleNamespace(getsockname=lambda: ("127.0.0.1" if address[0] == "localhost" else address[0], 0))
        ],
    )
    monkeypatch.setattr(app.HttpServer, "start", lambda server, listener: None)
    monkeypatch.setattr(app, "AccessControl", lambda loopback, keys, *rest: generated_keys.extend(keys))
    app.start_http_server(ModelRegistry(ServerState(Settings(**exposure, no_auth=no_auth)), None))
    assert generated_keys == re.findall(r"API key: (\S{32})", capsys.readouterr().out) and len(generated_keys) == (
        not no_auth
    )


def test_while_loading_health_reports_it_and_a_signal_still_exits_0():
    program = (
        "import time; from server import cli, model_factory as f; f.resolve_model = lambda *_, **__: time.sleep(600)"
    )
    program += "; cli.main()"
    with servers.start_server(wait=False, program=("-c", program)) as server:
        health = server.get("/health")
        assert (health.status, health.json()["status"]) == (503, "loading")
        for path in ("/generate", "/tokenize"):
            assert server.post(path, {}).json()["error"]["code"] == "model_loading"
        assert [server.get(path).status for path in ("/", "/info", "/metrics")] == [200] * 3
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_tls_with_a_cross_origin_request(tmp_path):
    (cert, key), allowed_origin = make_certificate(tmp_path, "localhost"), "https://app.example"
    with scripted_engine.start_scripted_server(
        "--tls-cert", cert, "--tls-key", key, "--allow-origin", allowed_origin
    ) as (
        server,
        _,
    ):
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=cert))
        opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))

        def tokenize(origin):
            headers = {"Origin": origin, "Content-Type": "text/plain"}
            url = f"https://localhost:{server.port}/tokenize"
            return opener.open(urllib.request.Request(url, b'{"text": "one two"}', headers))

        with tokenize(allowed_origin) as response:
            assert (json.load(response)["count"], response.headers["Access-Control-Allow-Origin"]) == (
                2,
                allowed_origin,
            )
        with pytest.raises(urllib.error.HTTPError, match="403"):
            tokenize("https://other.example")
        assert server.url.startswith("https://")


def test_a_gguf_file_with_a_custom_template_and_web_directory(tmp_path):
    model, template = write_tiny_model(tmp_path / "tiny.gguf"), tmp_path / "template.jinja"
    template.write_text("{{ bos_token }}{{ messages[0].content }}")
    (tmp_path / "index.html").write_text("mine")
    flags = ["--chat-template", template, "-w", tmp_path, "-l", "--kernels", "stock", "--max-body", 1024]
    with servers.start_server(*flags, model=model) as server:
        assert server.get("/").body == b"mine" and server.get("/info").json()["kernel"]["name"] == "stock"
        assert server.post("/generate", {"prompt": "a" * 1024}).status == 413
        text = "The cat sat on the"
        raw = server.post("/tokenize", {"text": text}).json()["ids"]
        chat = server.post("/tokenize", {"messages": [{"role": "user", "content": text}]}).json()["ids"]
        assert chat.count(raw[0]) == 1  # one BOS
        spaced = {"prompt": text, "logit_bias": {raw[1]: 100}, "max_tokens": 1}
        assert server.post("/generate", spaced | {"raw": True}).json()["text"].startswith(" ")
        echoed = server.post("/v1/completions", spaced | {"echo": True, "logprobs": 0}).json()["choices"][0]
        assert echoed["logprobs"]["text_offset"][-1] == len(text) and echoed["text"].startswith(text + " ")
