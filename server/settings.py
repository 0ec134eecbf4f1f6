"""Declares every setting. `cli.py` derives a flag and an environment variable from each field."""

# ruff: noqa: RUF009  (`define_flag` returns a dataclass field)

from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from .errors import StartupError
from .http.limits import Limits
from .ipc.engine_messages import MAX_DENOISING_STEPS, MAX_ENTROPY_NATS, MAX_TEMPERATURE, DenoisingParams
from .models.model_selection import DTYPES

SettingValue = TypeVar("SettingValue")
SECONDS_PER_DAY = 86_400
DEFAULT_TOKENIZER_WORKERS = 4
DEFAULT_TOKENIZER_TIMEOUT = 60.0
DEFAULT_DENOISING_PARAMS = DenoisingParams()


def define_flag(default: SettingValue, help: str, short: str = "", **options: Any) -> SettingValue:
    """Return a dataclass field whose metadata holds the arguments for argparse's `add_argument`."""
    return field(default=default, metadata={"help": help, "short": short, **options})


def make_range_parser(minimum: float, maximum: float, number_type: type[float] = int) -> Callable[[str], float]:
    def parse_number(text: str) -> float:
        try:
            if minimum <= number_type(text) <= maximum:
                return number_type(text)
        except ValueError:
            pass
        raise ArgumentTypeError(
            f"{text!r} is not a {'whole ' * (number_type is int)}number from {minimum} to {maximum}"
        )

    return parse_number


def parse_count_range(text: str) -> tuple[int, int]:
    """Parse N or MIN:MAX into (min, max)."""
    min_text, colon, max_text = text.partition(":")
    parse_count = make_range_parser(1, 1024)
    min_count = int(parse_count(min_text))
    max_count = int(parse_count(max_text)) if colon else min_count
    if min_count > max_count:
        raise ArgumentTypeError(f"{text!r} has its MIN above its MAX")
    return min_count, max_count


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_comma_list(text: str) -> list[str]:
    """Split `text` at commas. An empty value is an error, so that an unset shell variable cannot disable a check."""
    if values := [part.strip() for part in text.split(",") if part.strip()]:
        return values
    raise ArgumentTypeError("the value is empty")


LIST_FLAG_OPTIONS: dict[str, Any] = {"action": "extend", "type": parse_comma_list}


@dataclass(frozen=True)
class Settings:
    # The model
    path: str = define_flag(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "a GGUF file, a Hugging Face directory or a hub id", "-p"
    )
    embedding_model: str | None = define_flag(None, "a second model, for /v1/embeddings")
    mmproj: str | None = define_flag(
        None, "the GGUF projector for images and audio, or none (default: the model's own)"
    )
    dtype: str | None = define_flag(
        None, "the type that safetensors weights are converted to (default: q8_0)", type=str.lower, choices=DTYPES
    )
    chat_template: Path | None = define_flag(
        None, "a Jinja file that replaces the model's chat template", type=parse_path
    )
    allow_request_templates: bool = define_flag(False, "honour `chat_template` in requests")
    sample_types: Path | None = define_flag(None, "a Python file whose TYPES add to /transform's", type=parse_path)

    # The engine
    threads: int | None = define_flag(
        None, "maximum compute threads (default: usable physical cores)", "-t", type=make_range_parser(1, 512)
    )
    low: bool = define_flag(False, "minimize memory use, at some cost in speed", "-l")
    tokens: int | None = define_flag(
        None,
        "KV cache capacity in tokens, shared by all requests (default: sized from free memory)",
        type=make_range_parser(16, 1 << 24),
    )
    kernels: Literal["auto", "stock"] = define_flag(
        "auto", "auto for the custom CPU kernels, stock for ggml's", choices=["auto", "stock"]
    )
    gpu_layers: int | None = define_flag(
        None, "layers to offload to the GPU, if the build supports it (default: all)", type=make_range_parser(0, 9999)
    )
    engine_timeout: float = define_flag(
        120,
        "seconds without progress before the engine is restarted",
        type=make_range_parser(1, SECONDS_PER_DAY, float),
    )
    tokenizer_workers: int = define_flag(
        DEFAULT_TOKENIZER_WORKERS, "maximum tokenizer worker processes", type=make_range_parser(1, 64)
    )
    tokenizer_timeout: float = define_flag(
        DEFAULT_TOKENIZER_TIMEOUT,
        "timeout for one tokenizer worker request, in seconds",
        type=make_range_parser(5, 300, float),
    )

    # Diffusion models. The last six are the defaults of request fields with the same names.
    diffusion_canvas: int = define_flag(
        200, "the canvas length for a request with no max_tokens", type=make_range_parser(1, 1 << 16)
    )
    diffusion_max_canvas: int = define_flag(
        1024, "the maximum canvas length that a request may set", type=make_range_parser(1, 1 << 16)
    )
    max_denoising_steps: int = define_flag(
        DEFAULT_DENOISING_PARAMS.max_steps,
        "maximum denoising steps for one completion",
        type=make_range_parser(1, MAX_DENOISING_STEPS),
    )
    diffusion_block_length: int = define_flag(
        DEFAULT_DENOISING_PARAMS.block_length,
        "denoise the canvas in blocks of this length; 0 for one block",
        type=make_range_parser(0, 1 << 16),
    )
    diffusion_eb_t_max: float = define_flag(
        DEFAULT_DENOISING_PARAMS.t_max,
        "the first step's temperature",
        type=make_range_parser(0, MAX_TEMPERATURE, float),
    )
    diffusion_eb_t_min: float = define_flag(
        DEFAULT_DENOISING_PARAMS.t_min, "the last step's temperature", type=make_range_parser(0, MAX_TEMPERATURE, float)
    )
    diffusion_eb_entropy_bound: float = define_flag(
        DEFAULT_DENOISING_PARAMS.entropy_bound,
        "the maximum total entropy of the tokens that one step unmasks, in nats",
        type=make_range_parser(0, MAX_ENTROPY_NATS, float),
    )
    diffusion_eb_confidence: float = define_flag(
        DEFAULT_DENOISING_PARAMS.confidence_threshold,
        "the mean entropy below which all remaining tokens are unmasked",
        type=make_range_parser(0, MAX_ENTROPY_NATS, float),
    )

    # The cluster
    replicas: tuple[int, int] | None = define_flag(
        None,
        "run this many engines on Ray Serve, each with its own --batch",
        type=parse_count_range,
        metavar="N|MIN:MAX",
    )
    ray_address: str | None = define_flag(None, "the Ray cluster to run the replicas on (default: start a local one)")
    replica_gpus: float | None = define_flag(
        None, "GPUs for each replica (default: 1 with --gpu-layers, else 0)", type=make_range_parser(0, 64, float)
    )

    # The queue
    batch: int = define_flag(32, "maximum concurrent generations", type=make_range_parser(1, 256))
    queue: int = define_flag(256, "maximum queued requests, beyond --batch", type=make_range_parser(0, 100_000))
    queue_per_client: int | None = define_flag(
        None, "maximum queued requests from one client", type=make_range_parser(1, 100_000)
    )
    request_timeout: float | None = define_flag(
        None,
        "seconds that a request may take, queueing included (default: no limit while the engine makes progress)",
        type=make_range_parser(1, SECONDS_PER_DAY, float),
    )
    grace: float = define_flag(
        30,
        "seconds that accepted requests get to finish at shutdown",
        type=make_range_parser(0, SECONDS_PER_DAY, float),
    )

    # HTTP
    host: str = define_flag("localhost", "the address to listen on; localhost is both 127.0.0.1 and ::1")
    port: int = define_flag(8080, "the port to listen on; 0 picks a free one", type=make_range_parser(0, 65535))
    web: Path | None = define_flag(
        None, "the directory served at / (default: the built-in page)", "-w", type=parse_path
    )
    max_body: int = define_flag(
        Limits().max_body, "the maximum request body size, in bytes", type=make_range_parser(1024, 128 << 20)
    )
    max_connections: int = define_flag(
        Limits().max_connections, "maximum open connections", type=make_range_parser(1, 1_000_000)
    )

    # Access
    api_key: list[str] | None = define_flag(
        None, "a key that clients must send; repeat it for more", **LIST_FLAG_OPTIONS
    )
    api_key_file: Path | None = define_flag(None, "a file of API keys, one per line", type=parse_path)
    no_auth: bool = define_flag(False, "require no API key, even beyond loopback, behind a proxy or with --allow-host")
    allow_origin: list[str] | None = define_flag(
        None, "an origin that may make cross-origin requests, or *", **LIST_FLAG_OPTIONS
    )
    allow_host: list[str] | None = define_flag(
        None, "an additional Host header value to accept, or *", **LIST_FLAG_OPTIONS
    )
    allow_media_host: list[str] | None = define_flag(
        None, "a HOST or HOST:PORT that media URLs may name", **LIST_FLAG_OPTIONS
    )
    tls_cert: Path | None = define_flag(None, "a PEM certificate chain; turns TLS on", type=parse_path)
    tls_key: Path | None = define_flag(None, "the private key for --tls-cert", type=parse_path)

    def __post_init__(self) -> None:
        if (t_min := self.diffusion_eb_t_min) > (t_max := self.diffusion_eb_t_max):
            raise StartupError(f"--diffusion-eb-t-min is {t_min:g}, which is above --diffusion-eb-t-max, {t_max:g}.")
