"""Readers for the config files of a Hugging Face model directory, shared by the converter and tokenizer workers."""

import json
from pathlib import Path
from typing import Any

from ..errors import StartupError
from .gguf_header import make_corrupt_file_error

JsonObject = dict[str, Any]
# generation_config.json key -> request field
SAMPLING_FIELD_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p")} | {
    "repetition_penalty": "repeat_penalty"
}


class CorruptFileError(StartupError):
    def __init__(self, path: Path, cause: ValueError) -> None:
        super().__init__(str(make_corrupt_file_error(path, f"is not valid JSON ({cause})")))
        self.client_message = f"The model's {path.name} is not valid JSON."  # omits the server's paths


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`. Return {} if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise CorruptFileError(path, error) from error


def read_tokenizer_config(directory: Path) -> JsonObject:
    """Merge special_tokens_map.json and tokenizer_config.json, with special tokens such as `eos_token` as strings."""
    config = read_json(directory / "special_tokens_map.json") | read_json(directory / "tokenizer_config.json")
    return {key: value.get("content", value) if isinstance(value, dict) else value for key, value in config.items()}


def read_chat_templates(directory: Path, tokenizer_config: JsonObject) -> dict[str, str]:
    """Return the chat templates by name. A .jinja file overrides the JSON entry of the same name."""
    inline_templates = (
        tokenizer_config.get("chat_template") or read_json(directory / "chat_template.json").get("chat_template") or {}
    )
    if isinstance(inline_templates, str):
        inline_templates = {"default": inline_templates}
    elif isinstance(inline_templates, list):
        inline_templates = {entry["name"]: entry["template"] for entry in inline_templates}
    template_paths = {file.stem: file for file in sorted(directory.glob("additional_chat_templates/*.jinja"))}
    if (default_path := directory / "chat_template.jinja").exists():
        template_paths["default"] = default_path
    return {**inline_templates, **{name: file.read_text("utf-8-sig") for name, file in template_paths.items()}}


def read_sampling_defaults(directory: Path) -> dict[str, float]:
    """Return the sampling parameters of generation_config.json, keyed by request field name."""
    generation_config = read_json(directory / "generation_config.json")
    if generation_config.get("do_sample") is False:
        generation_config["temperature"] = 0.0
    return {
        field_name: generation_config[key]
        for key, field_name in SAMPLING_FIELD_NAMES.items()
        if generation_config.get(key) is not None
    }


def read_preprocessor_config(directory: Path, processor: str = "image_processor") -> JsonObject:
    """Return the `processor` section of processor_config.json, or the separate file that older checkpoints use."""
    section = read_json(directory / "processor_config.json").get(processor)
    if processor == "video_processor":
        section = section or read_json(directory / "video_preprocessor_config.json")
    return dict(section or read_json(directory / "preprocessor_config.json"))
