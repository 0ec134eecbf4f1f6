"""Write a model's special tokens, chat templates and sampling defaults as GGUF metadata."""

from pathlib import Path

from gguf import GGUFWriter

from ...errors import StartupError
from ..hf_config import JsonObject, read_chat_templates, read_json, read_sampling_defaults, read_tokenizer_config
from .vocabulary import list_steps

# GGUF has no list of EOS tokens, but llama.cpp stops generation at the token of each of these keys.
END_TOKEN_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Hugging Face token role -> GGUF key, in llama.cpp's spelling.
SPECIAL_TOKEN_KEYS = {"bos": "bos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}


def write_chat_settings(
    writer: GGUFWriter, directory: Path, config: JsonObject, tokenizer: JsonObject, token_ids: dict[str, int]
) -> None:
    tokenizer_config = read_tokenizer_config(directory)
    generation_config = read_json(directory / "generation_config.json")
    _write_special_tokens(writer, tokenizer_config, config, generation_config, tokenizer, token_ids)
    if templates := read_chat_templates(directory, tokenizer_config):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    _write_sampling_defaults(writer, read_sampling_defaults(directory))


def _write_special_tokens(
    writer: GGUFWriter,
    tokenizer_config: JsonObject,
    config: JsonObject,
    generation_config: JsonObject,
    tokenizer: JsonObject,
    token_ids: dict[str, int],
) -> None:
    vocabulary_ids = set(token_ids.values())

    def filter_valid_ids(value: int | list[int] | None) -> list[int]:
        return [token_id for token_id in (value if isinstance(value, list) else [value]) if token_id in vocabulary_ids]

    def find_role_ids(role: str) -> list[int]:
        text = tokenizer_config.get(f"{role}_token")
        return [token_ids[text]] if text in token_ids else filter_valid_ids(config.get(f"{role}_token_id"))

    prefix_ids, suffix_ids = ([token_ids[text] for text in affix] for affix in _get_special_affixes(tokenizer))
    ids_by_role = {role: find_role_ids(role) for role in SPECIAL_TOKEN_KEYS} | (
        {"bos": prefix_ids} if prefix_ids else {}
    )
    for role, role_ids in ids_by_role.items():
        if role_ids:
            writer.add_uint32(f"tokenizer.ggml.{SPECIAL_TOKEN_KEYS[role]}_token_id", role_ids[0])
    end_ids = list(
        dict.fromkeys(
            suffix_ids + find_role_ids("eos") + filter_valid_ids((config | generation_config).get("eos_token_id"))
        )
    )
    if len(end_ids) > len(END_TOKEN_KEYS):
        raise StartupError(
            f"it has {len(end_ids)} end tokens, and GGUF holds {len(END_TOKEN_KEYS)}. Shorten eos_token_id."
        )
    for key, token_id in zip(END_TOKEN_KEYS, end_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token_id)
    writer.add_add_bos_token(bool(prefix_ids or (tokenizer_config.get("add_bos_token") and ids_by_role["bos"])))
    writer.add_add_eos_token(bool(suffix_ids))


def _get_special_affixes(tokenizer: JsonObject) -> tuple[list[str], list[str]]:
    """Return the special tokens that the tokenizer's post-processor adds before and after a text."""
    for step in list_steps(tokenizer, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return step["cls"][:1], step["sep"][:1]
        if step["type"] == "TemplateProcessing":
            names = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            return names[: names.index(None)], names[names.index(None) + 1 :]
    return [], []


def _write_sampling_defaults(writer: GGUFWriter, defaults: dict[str, float]) -> None:
    for name, write in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repeat_penalty", writer.add_sampling_penalty_repeat),
    ):
        if name in defaults:
            write(float(defaults[name]))
    if "top_k" in defaults:
        writer.add_sampling_top_k(int(defaults["top_k"]))
