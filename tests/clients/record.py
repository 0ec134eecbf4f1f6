"""Runs the examples that are too slow for the tests, and writes their requests and scores to recorded.json.

The clients need an environment of their own, since transformers pins an older tokenizers than the server does:

    python -m venv /tmp/clients && /tmp/clients/bin/pip install 'lm-eval[api,hf]' guidellm
    PATH=/tmp/clients/bin:$PATH .venv/bin/python -m tests.clients.record
"""

import contextlib
import json
import select
import socket
import socketserver
import tempfile
import threading
from pathlib import Path

import h11

from tests import servers
from tests.clients.examples import EXAMPLES, run_example

TRANSFORMERS_COMMAND = f"""lm_eval --model hf --model_args pretrained={servers.MODEL},dtype=float32 --device cpu \
  --tasks quiz --include_path tests/clients/quiz --batch_size 12 --log_samples --output_path results"""


def parse_requests(data):
    """Yield the method, path and JSON body of each request in `data`."""
    while data:
        connection = h11.Connection(h11.SERVER)
        connection.receive_data(data)
        head, body = connection.next_event(), b""
        while isinstance(event := connection.next_event(), h11.Data):
            body += event.data
        yield {"method": head.method.decode(), "path": head.target.decode(), "body": json.loads(body or "null")}
        data = connection.trailing_data[0]


@contextlib.contextmanager
def record_requests(server, requests):
    """Yield the port of a transparent TCP proxy to `server`, which appends each request to `requests`."""

    def relay_connection(client, *_):
        sent = b""
        with socket.create_connection(("127.0.0.1", server.port)) as upstream, contextlib.suppress(ConnectionError):
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(1 << 16):
                (upstream if source is client else client).sendall(data)
                sent += data if source is client else b""
        requests.extend(parse_requests(sent))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay_connection) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy.server_address[1]
        proxy.shutdown()


@contextlib.contextmanager
def run_in_temp_directory(code, port):
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "tests").symlink_to(servers.ROOT / "tests")
        run_example("sh", code, port, name)
        yield Path(name)


def run_lm_eval(code, port=0):
    with run_in_temp_directory(code, port) as directory:
        metrics = json.loads(next(directory.glob("results/*/results_*")).read_text())["results"]["quiz"]
        samples = map(json.loads, next(directory.glob("results/*/samples_*")).read_text().splitlines())
    scores = {
        arguments["arg_0"] + arguments["arg_1"]: [arguments["arg_1"], round(float(score), 4)]
        for sample in samples
        for arguments, (score, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True)
    }
    return {"acc": metrics["acc,none"], "acc_norm": metrics["acc_norm,none"], "scores": scores}


def print_comparison(name, results, reference):
    differences = [abs(results["scores"][text][1] - score) for text, (_, score) in reference["scores"].items()]
    print(f"lm-eval, {name}: acc {results['acc']:.3f}, acc_norm {results['acc_norm']:.3f}", end="; ")
    mean_difference = sum(differences) / len(differences)
    print(f"log-likelihoods differ by {mean_difference:.3f} on average, and {max(differences):.3f} at most", flush=True)


def main():
    reference = run_lm_eval(TRANSFORMERS_COMMAND)
    print_comparison("transformers", reference, reference)
    with servers.start_server("--tokens", 4096, "--dtype", "f16") as server:
        print_comparison("F16", run_lm_eval(EXAMPLES["lm-eval"][1], server.port), reference)

    sent = {"lm-eval": [], "guidellm": []}
    with servers.start_server("--tokens", 4096) as server:
        with record_requests(server, sent["lm-eval"]) as port:
            print_comparison("Q8_0", run_lm_eval(EXAMPLES["lm-eval"][1], port), reference)
        with (
            record_requests(server, sent["guidellm"]) as port,
            run_in_temp_directory(EXAMPLES["guidellm"][1], port) as directory,
        ):
            metrics = json.loads((directory / "benchmarks.json").read_text())["benchmarks"][0]["metrics"]
    print("guidellm:", metrics["request_totals"], "of", metrics["output_token_count"]["successful"]["mean"], "tokens")
    Path(__file__).with_name("recorded.json").write_text(json.dumps(sent | {"transformers": reference}) + "\n")


if __name__ == "__main__":
    main()
