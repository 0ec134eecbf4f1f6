"""Write the RoPE settings as GGUF metadata. Unsupported ones are rejected: ignoring one silently corrupts output."""

import math
import sys

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from ..hf_config import JsonObject
from .architectures import Architecture, get_head_size, make_unsupported_error
from .checkpoint import Float32Array

# llama.cpp hard-codes these settings, so no other value is supported.
FIXED_ROPE_SETTINGS = {
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


def write_rope(writer: GGUFWriter, architecture: Architecture, config: JsonObject) -> Float32Array | None:
    """Write the RoPE settings and context length. For Llama 3 scaling, return the rope_freqs tensor of divisors."""
    # transformers 5 keeps everything in rope_parameters; before that only the scaling had a section.
    top_level = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor", "rope_interleaved")}
    sections = (top_level, config.get("rope_parameters") or {}, config.get("rope_scaling") or {})
    rope = {key: value for section in sections for key, value in section.items() if value is not None}
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    if rope_type not in architecture.rope_types:
        raise make_unsupported_error(f"RoPE scaling of type {rope_type}")

    freq_base = rope.pop("rope_theta", 10000.0)
    context_length = config["max_position_embeddings"]
    divisors = None
    original_length = rope.pop("original_max_position_embeddings", context_length)
    factor = 1 if rope_type == "default" else rope.pop("factor")
    if rope_type in ("linear", "yarn"):  # "dynamic" applies only past max_position_embeddings
        writer.add_rope_scaling_type(RopeScalingType(rope_type))
        writer.add_rope_scaling_factor(factor)
    if rope_type == "yarn":
        writer.add_rope_scaling_orig_ctx_len(original_length)
        default_attention_factor = 1 + 0.1 * math.log(factor)  # llama.cpp multiplies by this itself
        writer.add_rope_scaling_attn_factors(
            rope.pop("attention_factor", default_attention_factor) / default_attention_factor
        )
        context_length = max(context_length, int(original_length * factor))
    if rope_type == "llama3":
        head_dim = get_head_size(config)
        low_factor, high_factor = rope.pop("low_freq_factor"), rope.pop("high_freq_factor")
        rotation_counts = original_length / (2 * math.pi * freq_base ** (np.arange(0, head_dim, 2) / head_dim))
        unscaled_weight = (
            np.clip((rotation_counts - low_factor) / (high_factor - low_factor), 0, 1)
            if high_factor > low_factor
            else rotation_counts > low_factor
        )
        divisors = (1 / (unscaled_weight + (1 - unscaled_weight) / factor)).astype(np.float32)
    for key, value in rope.items():
        if FIXED_ROPE_SETTINGS.get(key) != value:
            raise make_unsupported_error(f"the RoPE setting {key} = {value}")

    writer.add_rope_freq_base(freq_base)
    writer.add_rope_dimension_count(get_head_size(config))
    writer.add_context_length(_clamp_to_sliding_window(config, context_length))
    return divisors


def _clamp_to_sliding_window(config: JsonObject, context_length: int) -> int:
    """Clamp `context_length` to the sliding window, which llama.cpp does not implement for these architectures."""
    window = config.get("use_sliding_window", config.get("model_type") == "mistral") and config.get("sliding_window")
    if window and window < context_length:
        print(f"The context is limited to the model's sliding window of {window} tokens.", file=sys.stderr)
        return int(window)
    return context_length
