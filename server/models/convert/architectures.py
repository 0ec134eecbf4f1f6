"""The convertible architectures, and the GGUF metadata that holds each one's hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gguf import MODEL_ARCH, GGUFWriter, PoolingType

from ...errors import StartupError
from ..hf_config import JsonObject, read_json

USE_GGUF_HINT = (
    "Pass a GGUF copy of the model (org/repo-GGUF:Q8_0), or make one with llama.cpp's convert_hf_to_gguf.py."
)
POOLING_TYPES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


@dataclass(frozen=True)
class Architecture:
    gguf: MODEL_ARCH
    write_metadata: Callable[[GGUFWriter, JsonObject], None]
    # Config keys that llama.cpp hard-codes. A config may omit them, or set one of these values.
    fixed_config: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    rope_types: tuple[str, ...] = ()  # the RoPE scaling types that llama.cpp implements for it
    # Regular expressions over tensor names:
    prefix_pattern: str | None = None  # stripped from the name
    drop_pattern: str | None = None
    transpose_pattern: str | None = None
    interleave_pattern: str | None = None  # RoPE pairs adjacent rows in llama.cpp, head halves in transformers
    ties_embeddings: bool = False  # the default of tie_word_embeddings
    is_encoder: bool = False  # produces embeddings only
    dtype: str = "q8_0"
    f16_tensors: tuple[str, ...] = ()  # tensors that stay F16 in a Q8_0 file


def get_head_size(config: JsonObject) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _write_common_metadata(writer: GGUFWriter, config: JsonObject) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])


def _write_llama_metadata(writer: GGUFWriter, config: JsonObject) -> None:
    """Write the Llama hyperparameters, except the context length: rope.py derives it from the RoPE scaling."""
    _write_common_metadata(writer, config)
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(get_head_size(config))
    writer.add_value_length(get_head_size(config))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))


def _write_dream_metadata(shift_logits: bool, writer: GGUFWriter, config: JsonObject) -> None:
    _write_llama_metadata(writer, config)
    writer.add_causal_attention(False)
    writer.add_diffusion_shift_logits(shift_logits)


def _write_gpt2_metadata(writer: GGUFWriter, config: JsonObject) -> None:
    writer.add_block_count(config["n_layer"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_context_length(config["n_positions"])
    writer.add_layer_norm_eps(config.get("layer_norm_epsilon", 1e-5))


def _write_bert_metadata(writer: GGUFWriter, config: JsonObject) -> None:
    _write_common_metadata(writer, config)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_causal_attention(False)


QWEN2 = Architecture(
    MODEL_ARCH.QWEN2,
    _write_llama_metadata,
    fixed_config={"hidden_act": ("silu", "swish")},
    rope_types=("default", "dynamic", "linear", "yarn"),
    drop_pattern=r"rotary_emb\.inv_freq$",
)
QWEN3 = replace(QWEN2, gguf=MODEL_ARCH.QWEN3, fixed_config={**QWEN2.fixed_config, "attention_bias": (False,)})
DREAM = replace(QWEN2, gguf=MODEL_ARCH.DREAM, write_metadata=partial(_write_dream_metadata, True))
LLAMA = replace(
    QWEN2, gguf=MODEL_ARCH.LLAMA, rope_types=(*QWEN2.rope_types, "llama3"), interleave_pattern=r"\.[qk]_proj\."
)
SMOLVLM = replace(
    LLAMA, prefix_pattern=r"text_model\.", drop_pattern=rf"^model\.(vision_model|connector)\.|{LLAMA.drop_pattern}"
)
GPT2 = Architecture(
    MODEL_ARCH.GPT2,
    _write_gpt2_metadata,
    fixed_config={
        "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    prefix_pattern=r"^transformer\.",
    drop_pattern=r"\.attn\.(masked_)?bias$",
    transpose_pattern=r"\.c_(attn|proj|fc)\.weight$",
    ties_embeddings=True,
    f16_tensors=("token_embd.weight",),  # also the output layer, whose input has large outliers
)
BERT = Architecture(
    MODEL_ARCH.BERT,
    _write_bert_metadata,
    fixed_config={"hidden_act": ("gelu", "gelu_new"), "position_embedding_type": ("absolute",), "is_decoder": (False,)},
    prefix_pattern=r"^bert\.",
    drop_pattern=r"^(pooler|cls)\.|position_ids$",
    is_encoder=True,
    dtype="f16",  # with Q8_0 some embeddings fall below a cosine of 0.998
)

ARCHITECTURES = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": LLAMA,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
    "DreamModel": DREAM,
    "A2DQwen2LMHeadModel": replace(DREAM, write_metadata=partial(_write_dream_metadata, False)),  # the dLLM library's
    "Idefics3ForConditionalGeneration": SMOLVLM,
    "SmolVLMForConditionalGeneration": SMOLVLM,
    "GPT2LMHeadModel": GPT2,
    "BertModel": BERT,
    "BertForMaskedLM": BERT,
}


def make_unsupported_error(feature: str) -> StartupError:
    """Build the error for a model feature that the converter cannot represent in GGUF."""
    return StartupError(f"{feature} is not supported. {USE_GGUF_HINT}")


def flatten_text_config(config: JsonObject) -> JsonObject:
    """Flatten a vision-language model's `text_config` section, which omits values that equal Llama's defaults."""
    if "text_config" not in config:
        return config
    defaults = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
    return {**defaults, **config["text_config"], **config}


def get_architecture(config: JsonObject) -> Architecture:
    """Return the architecture that `config` names. Raise StartupError if the model cannot be converted."""
    name = (config.get("architectures") or [config.get("model_type", "(not named in config.json)")])[0]
    if name not in ARCHITECTURES:
        raise StartupError(f"its architecture is {name}, and only {', '.join(ARCHITECTURES)} convert. {USE_GGUF_HINT}")
    if config.get("quantization_config") or config.get("quantization"):
        raise StartupError("its weights are already quantized. Pass the original model, or a GGUF copy of it.")
    for key, values in ARCHITECTURES[name].fixed_config.items():
        if key in config and config[key] not in values:
            raise make_unsupported_error(f"{key} = {config[key]}")
    return ARCHITECTURES[name]


def read_pooling_type(directory: Path, architecture: Architecture) -> PoolingType | None:
    """Return the sentence-transformers pooling type from modules.json, or None for a generative model."""
    pooling = PoolingType.MEAN if architecture.is_encoder else None
    for module in read_json(directory / "modules.json"):
        module_type = module["type"].rpartition(".")[2]
        if module_type == "Pooling":
            config = read_json(directory / module["path"] / "config.json")
            enabled_modes = [
                key[len("pooling_mode_") :] for key, enabled in config.items() if "pooling_mode_" in key and enabled
            ]
            modes = config.get("pooling_mode") or enabled_modes
            mode = modes if isinstance(modes, str) else "+".join(modes)
            if not mode:
                raise StartupError(f"{module['path']}/config.json is missing or names no pooling mode.")
            if mode not in POOLING_TYPES:
                raise make_unsupported_error(f"the pooling mode {mode}")
            pooling = POOLING_TYPES[mode]
        elif module_type not in ("Transformer", "Normalize"):
            raise make_unsupported_error(f"the {module_type} module in modules.json")
    return pooling
