"""Parse the value of `-p`, and select a model's files in a hub repository or a directory."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

from ..errors import StartupError
from ..ipc.converter_messages import Repository

DTYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q5_0", "iq4_nl", "q4_k_m", "q5_k_m", "q6_k")
PREFERRED_QUANTS = ("Q8_0", "Q4_K_M")
UNQUANTIZED = "unquantized"  # a dtype for scoring: the most precise weights that the model's name allows
UNQUANTIZED_TYPES = ("F32", "BF16", "F16")  # in order of preference
PROJECTOR_TYPES = ("Q8_0", "F16", "BF16", "F32")  # in order of preference

# The files other than weights that the converter or the tokenizer reads.
CONFIG_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "modules.json",
    "*_Pooling/config.json",
    "model.safetensors.index.json",
)
BPE_FILES = ("vocab.json", "merges.txt")  # read only if tokenizer.json is absent
WEIGHT_PATTERNS = ("model.safetensors", "model*-of-*.safetensors")

_REPOSITORY_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)"
_HUB_PREFIX = r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)"
_HUB_ID = re.compile(rf"{_HUB_PREFIX}?{_REPOSITORY_ID}/?(?:@(?P<revision>\w[\w./-]*))?(?::(?P<tag>.+))?", re.ASCII)
_HUB_URL = re.compile(
    rf"{_HUB_PREFIX}{_REPOSITORY_ID}/(?:tree|blob|resolve)/(?P<revision>[^/]+)/?(?P<tag>.*)", re.ASCII
)
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# From llama.cpp's common/download.cpp. Case matters: x-MTP-Q8_0.gguf is a model that includes its draft head.
_DRAFT_HEAD = re.compile(r"(mtp|eagle3|dflash|dspark)-")
_QUANT_VARIANT = r"(ud|i1)-"  # Unsloth's dynamic quants, and importance-matrix quants
_QUANT = rf"(?<![a-z0-9])({_QUANT_VARIANT})?([it]?q\d|(mx|nv)fp\d|fp8)\w*"
_GENERIC_WORDS = rf"mmproj|ggml|model|gguf$|{_QUANT}|(?<![a-z0-9])b?fp?(16|32)"


def parse_repository(spec: str) -> Repository | None:
    """Parse org/repo[@revision][:tag] or a hub URL. Return None if `spec` is neither."""
    spec = re.sub(r"[?#].*", "", spec)
    match = _HUB_URL.fullmatch(spec) or _HUB_ID.fullmatch(spec)
    if not match or is_gguf(match["id"]):
        return None
    tag = unquote(match["tag"] or "").rstrip("/")
    is_default_tag = tag in ("", "latest") or filter_by_patterns([tag], CONFIG_PATTERNS + WEIGHT_PATTERNS)
    return Repository(match["id"], unquote(match["revision"] or "main"), None if is_default_tag else tag)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def filter_by_patterns(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return sorted(file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns))


def strip_shard_suffix(name: str) -> str:
    """Remove the -NNNNN-of-NNNNN suffix from the name of a GGUF shard."""
    return _SHARD_SUFFIX.sub("", name)


def list_shards(name: str) -> list[str]:
    """Return the names of all shards of a GGUF model, given the name of any one."""
    if not (match := _SHARD_SUFFIX.search(name)) or not int(match[1]):
        return [name]
    return [_SHARD_SUFFIX.sub(f"-{index + 1:05}-of-{match[1]}", name) for index in range(int(match[1]))]


def select_model_files(
    source_name: str, files: Sequence[str], tag: str | None, dtype: str | None, with_weights: bool = True
) -> list[str]:
    """Select from `files` the shards of one GGUF model, or the files of a checkpoint to convert.

    With with_weights=False, the tokenizer's files suffice. `source_name` is the subject of error messages.
    """
    ggufs = {strip_shard_suffix(file): file for file in _list_model_ggufs(files, tag)}
    tag_matches = _filter_by_tag(ggufs, tag) if tag else []
    if (
        not with_weights
        and not tag_matches
        and "tokenizer.json" in files
        and (filter_by_patterns(files, WEIGHT_PATTERNS) or not ggufs)
    ):
        return filter_by_patterns(files, CONFIG_PATTERNS)
    if not tag_matches and "config.json" in files and filter_by_patterns(files, WEIGHT_PATTERNS):
        if tag and tag.lower() not in DTYPES:
            raise StartupError(
                f"{source_name} has no GGUF file for {tag}. It can be converted to: {', '.join(DTYPES)}."
            )
        return filter_by_patterns(
            files, CONFIG_PATTERNS + WEIGHT_PATTERNS + (() if "tokenizer.json" in files else BPE_FILES)
        )
    if not ggufs:
        raise StartupError(
            f"{source_name} holds neither a GGUF file nor config.json with model.safetensors. "
            "Use a GGUF copy of the model, or save it as safetensors."
        )
    if tag:
        candidates = tag_matches
    elif len(ggufs) == 1:
        candidates = list(ggufs.values())
    else:
        preferred = UNQUANTIZED_TYPES + PREFERRED_QUANTS if dtype == UNQUANTIZED else PREFERRED_QUANTS
        dtype = get_explicit_dtype(dtype)
        matches_by_quant = (_filter_by_tag(ggufs, quant) for quant in ([dtype] if dtype else preferred))
        candidates = next(filter(None, matches_by_quant), [])
    candidates = _drop_quant_variants(candidates)
    if len(candidates) != 1:
        problem = "several GGUF files" if candidates or not (tag or dtype) else f"no GGUF file for {tag or dtype}"
        raise StartupError(f"{source_name} has {problem}. Name one of: {', '.join(candidates or ggufs.values())}.")
    return list_shards(candidates[0])


def get_explicit_dtype(dtype: str | None) -> str | None:
    return None if dtype == UNQUANTIZED else dtype


def has_quantized_name(file: str) -> bool:
    return bool(re.search(_QUANT, file.lower()))


def _list_model_ggufs(files: Sequence[str], tag: str | None = None) -> list[str]:
    """List the GGUF files that are models, excluding draft heads unless `tag` names one.

    A keyword in the middle of a name marks a draft head only if another file has no keyword.
    """
    names = {file: file.rpartition("/")[2] for file in sorted(files) if _is_model_gguf(file)}
    has_plain_model = not all(map(_DRAFT_HEAD.search, names.values()))
    is_draft_head = _DRAFT_HEAD.search if has_plain_model else _DRAFT_HEAD.match
    return [
        file
        for file, name in names.items()
        if not is_draft_head(name) or strip_shard_suffix(file) == strip_shard_suffix(tag or "")
    ]


def _drop_quant_variants(files: list[str]) -> list[str]:
    """Among files of one model that match one type, prefer Q4_K_M to UD-Q4_K_M."""
    standard_quants = [file for file in files if not re.search(rf"(?<![a-z0-9]){_QUANT_VARIANT}", file.lower())]
    return standard_quants if standard_quants and len(set(map(_get_base_name, files))) == 1 else files


def list_required_files(
    source_name: str, files: Sequence[str], repository: Repository, dtype: str | None, with_weights: bool
) -> list[str]:
    """Return the model's files, and its projector if the repository has one and it is requested."""
    model_files = select_model_files(source_name, files, repository.tag, dtype, with_weights)
    projector = (
        with_weights
        and repository.with_projector
        and is_gguf(model_files[0])
        and select_projector(files, model_files[0])
    )
    return [*model_files, projector] if projector else model_files


def select_projector(files: Sequence[str], model: str) -> str | None:
    """Return the projector in `files` that has the name of `model`, else one whose name matches no other model."""
    projectors = [file for file in sorted(files) if is_gguf(file) and re.search(r"(^|/)(?!\.)[^/]*mmproj", file, re.I)]
    name_matches = [file for file in projectors if _get_base_name(file) == _get_base_name(model)]
    candidates = {file: file for file in name_matches or _match_partial_names(projectors, files, model)}
    return next(
        (file for quant in PROJECTOR_TYPES for file in _filter_by_tag(candidates, quant)), next(iter(candidates), None)
    )


def _match_partial_names(projectors: list[str], files: Sequence[str], model: str) -> list[str]:
    """Return the most specific projectors whose words all occur in the name of `model`, and of no other model."""
    other_models = [
        _split_name(file) for file in _list_model_ggufs(files) if _get_base_name(file) != _get_base_name(model)
    ]
    matches = {
        file: len(words)
        for file in projectors
        if (words := _split_name(file)) <= _split_name(model) and not any(words <= other for other in other_models)
    }
    return [file for file, word_count in matches.items() if word_count == max(matches.values())]


def _split_name(file: str) -> set[str]:
    """Return the identifying words of a file's name. A number such as 1.4b is one word."""
    return set(re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", _strip_generic_words(file)))


def _strip_generic_words(file: str) -> str:
    return re.sub(_GENERIC_WORDS, "", strip_shard_suffix(file).rpartition("/")[2].lower())


def _get_base_name(file: str) -> str:
    """Return the file's name without its quantization type or punctuation, such as smolvlm256minstruct."""
    return re.sub(r"[\W_]", "", _strip_generic_words(file))


def _is_model_gguf(file: str) -> bool:
    """Return False for projectors, importance matrices and macOS `._` files, which also end in .gguf."""
    return is_gguf(file) and not re.search(r"mmproj|imatrix\.gguf$|(^|/)(\.|imatrix[^/]*$)", file, re.IGNORECASE)


def _filter_by_tag(ggufs: dict[str, str], tag: str) -> list[str]:
    """Return the files in `ggufs` (unsharded name -> file) that `tag` names, or that contain it as a whole word."""
    if exact_match := ggufs.get(strip_shard_suffix(tag)):
        return [exact_match]
    # Q4_K must not match Q4_K_M, nor F16 BF16.
    tag_pattern = re.sub(r"^fp?(16|32)$", r"fp?\1", re.escape(strip_shard_suffix(tag).lower()))
    return [file for name, file in ggufs.items() if re.search(rf"(^|[-._/]){tag_pattern}($|[-./])", name.lower())]
