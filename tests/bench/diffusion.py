"""Requests a second from a diffusion model, against one run of llama-diffusion-cli for each request.

Both sides get the same GGUF file, prompts, canvas and number of steps, and all the cores.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from server.backend.resources import count_usable_cores
from server.models.resolver import resolve_model
from tests.bench import peer
from tests.diffusion import task
from tests.servers import MODEL

CLIENT_COUNT = 4
NO_EARLY_STOP_FIELDS = {"diffusion_eb_entropy_bound": 0, "diffusion_eb_confidence": 0, "ignore_eos": True}


def write_dream_layout_model(temp_directory):
    """Write SmolLM2-135M's weights in Dream's layout. The output is meaningless, but the step cost is realistic."""
    source, directory = Path(resolve_model(MODEL).config_directory), Path(temp_directory, "dream-135m")
    directory.mkdir()
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (directory / name).symlink_to(source / name)
    config = json.loads((source / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"architectures": ["DreamModel"], "mask_token_id": 3}))
    return directory


def request_server(server, canvas_length, step_count, fields, prompt):
    body = {"prompt": prompt, "max_tokens": canvas_length, "max_denoising_steps": step_count, "seed": 1, **fields}
    response = json.loads(server.request("/generate", body))
    assert response["timings"]["denoising_steps"] == step_count
    return response["text"]


def run_cli(command, lengths, thread_count, prompt):
    sizes = [argument for flag in ("-c", "-b", "-ub") for argument in (flag, lengths[prompt])]
    arguments = map(str, [*command, *sizes, "-t", thread_count, "-p", prompt])
    log = subprocess.run(list(arguments), capture_output=True, check=True).stderr.decode(errors="replace")
    assert "Error" not in log, log
    # The output is the log's last line. The CLI can exit before its logger writes that; the run still counts.
    return log.strip().rpartition("\n")[2]


def measure_rate(generate, prompts, client_count):
    with ThreadPoolExecutor(client_count) as pool:
        start_time = time.perf_counter()
        outputs = list(pool.map(generate, prompts))
        return len(prompts) / (time.perf_counter() - start_time), outputs


def compare_with_cli(model, prompts, canvas_length, step_count, fields, round_count, expected=None):
    command = [peer.build_target("llama-diffusion-cli"), "-m", model, "--seed", 1]
    command += ["--diffusion-steps", step_count, "--diffusion-eps", 0.001]
    with peer.start_tokenweir(model) as server:
        chat_bodies = {prompt: {"messages": [{"role": "user", "content": prompt}]} for prompt in prompts}
        lengths = {
            prompt: json.loads(server.request("/tokenize", chat_bodies[prompt]))["count"] + canvas_length
            for prompt in prompts
        }
        generate_on_server, generate_with_cli = (
            partial(request_server, server, canvas_length, step_count, fields),
            partial(run_cli, command, lengths),
        )
        variants = {
            "tokenweir, one at a time": (generate_on_server, 1),
            f"tokenweir, {CLIENT_COUNT} at a time": (generate_on_server, CLIENT_COUNT),
            "llama-diffusion-cli, one at a time": (partial(generate_with_cli, count_usable_cores()), 1),
            "llama-diffusion-cli, one on each core": (partial(generate_with_cli, 1), count_usable_cores()),
        }
        generate_on_server(prompts[0]), generate_with_cli(count_usable_cores(), prompts[0])  # warm-up
        results = [
            {name: measure_rate(generate, prompts, client_count) for name, (generate, client_count) in variants.items()}
            for _ in range(round_count)
        ]
    for name in variants:
        rates = [result[name][0] for result in results]
        line = f"  {name:40} {statistics.median(rates):8.2f} requests/s ({min(rates):.2f} to {max(rates):.2f})"
        if expected:
            pairs = zip(results[0][name][1], expected, strict=True)
            correct_count = sum(output == expected_output for output, expected_output in pairs)
            line += f", {correct_count} of {len(prompts)} outputs correct"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    round_count = parser.parse_args().rounds

    print("Reversing digits: a canvas of 12, in the one step that the model needs")
    texts = task.sample_held_out(100)
    compare_with_cli(
        peer.resolve_gguf(str(task.SHIFTED)), texts, 12, 1, {}, round_count, [text[::-1] for text in texts]
    )

    print("135M parameters: a canvas of 32, in 4 steps")
    with tempfile.TemporaryDirectory() as temp_directory:
        model = Path(peer.resolve_gguf(str(write_dream_layout_model(temp_directory))))
        try:
            compare_with_cli(
                model,
                [f"Reverse the digits of {text}." for text in texts[:4]],
                32,
                4,
                NO_EARLY_STOP_FIELDS,
                round_count,
            )
        finally:
            model.unlink()


if __name__ == "__main__":
    main()
