"""GGUF models with random weights, for layouts that no small real model has.

The vocabulary is SentencePiece: <unk>, <s>, </s>, the 256 bytes, then "▁" and printable ASCII, so any text encodes.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

BOS, EOS = 1, 2
VOCABULARY = 384
WINDOW = 16
CHARACTERS = ["▁", *map(chr, range(33, 127))]


def write_tiny_model(
    path,
    architecture="llama",
    *,
    width=64,
    layers=None,
    heads=2,
    kv_heads=1,
    hidden=None,
    vocabulary_size=VOCABULARY,
    context_length=2048,
    dtype="f32",
    template=None,
    seed=0,
    tensors_per_shard=0,
    pooling=None,
    experts=(8, 2),
    added_tokens=None,
):
    """Writes a llama, qwen2vl, qwen3moe, mamba (recurrent), lfm2 (hybrid) or a Gemma (with a sliding window).

    `added_tokens` maps additional tokens to their types.
    """
    later_gemma = architecture in ("gemma3", "gemma4", "gemma-embedding")
    layers = layers or (6 if later_gemma else 2)  # gemma3's first full-attention layer is its sixth
    hidden, head = hidden or 2 * width, width // heads
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_shard)
    writer.add_context_length(context_length)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(0 if architecture == "mamba" else heads)
    if pooling is not None:
        writer.add_uint32(f"{architecture}.pooling_type", pooling)
    _write_vocabulary(writer, vocabulary_size, template, added_tokens or {})

    attention = {
        "attn_q.weight": (width, width),
        "attn_k.weight": (kv_heads * head, width),
        "attn_v.weight": (kv_heads * head, width),
        "attn_output.weight": (width, width),
    }
    feed_forward = {
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (hidden, width),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }
    head_norms = {"attn_q_norm.weight": (head,), "attn_k_norm.weight": (head,)}
    shapes = {"token_embd.weight": (vocabulary_size, width), "output.weight": (vocabulary_size, width)}
    shapes["token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"] = (width,)

    if architecture == "mamba":
        blocks = [_build_mamba_block(writer, width)] * layers
    elif architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
        writer.add_head_count_kv([kv_heads * (layer % 2) for layer in range(layers)])
        convolution = {
            "shortconv.conv.weight": (width, 3),
            "shortconv.in_proj.weight": (3 * width, width),
            "shortconv.out_proj.weight": (width, width),
        }
        blocks = [feed_forward | (attention | head_norms if layer % 2 else convolution) for layer in range(layers)]
    else:
        writer.add_head_count_kv(kv_heads)
        block = attention | feed_forward | (head_norms if later_gemma else {})
        if architecture == "qwen2vl":
            writer.add_rope_dimension_sections([head // 8, 3 * head // 16, 3 * head // 16, 0])
        elif architecture == "qwen3moe":
            count, used = experts
            writer.add_expert_count(count)
            writer.add_expert_used_count(used)
            writer.add_expert_feed_forward_length(hidden)
            block = attention | head_norms | {"ffn_norm.weight": (width,), "ffn_gate_inp.weight": (count, width)}
            block |= {name.replace(".", "_exps."): (count, *shape) for name, shape in feed_forward.items() if shape[1:]}
        elif architecture != "llama":
            writer.add_sliding_window(WINDOW)
            block |= {"post_attention_norm.weight": (width,), "post_ffw_norm.weight": (width,)}
        if architecture == "gemma2":
            writer.add_attn_logit_softcapping(2.0)  # low enough to change the output
            writer.add_final_logit_softcapping(10.0)
            del shapes["output.weight"]
        elif architecture == "gemma4":  # its later layers read the cache of the first two, for the outputs alone
            writer.add_sliding_window_pattern([layer % 2 == 0 for layer in range(layers)])
            writer.add_shared_kv_layers(layers - 2)
            writer.add_embedding_length_per_layer_input(0)
            writer.add_key_length_swa(head)
            writer.add_value_length_swa(head)
            shapes["rope_freqs.weight"] = (head // 2,)
        blocks = [block] * layers
    for layer, block in enumerate(blocks):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in ({"attn_norm.weight": (width,)} | block).items()}

    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        is_matrix = len(shape) > 1 and shape[-1] % 32 == 0 and "gate_inp" not in name
        kind = Type[dtype.upper()] if is_matrix else Type.F32
        values = _make_random_tensor(random, name, shape)
        if architecture == "gemma4" and "q_norm" in name:
            values *= head**-0.5  # its attention has no scale of its own
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _build_mamba_block(writer, width):
    inner, state, rank = 2 * width, 16, 8
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    return {
        "ssm_in.weight": (2 * inner, width),
        "ssm_conv1d.weight": (inner, 4),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (width, inner),
    }


def _make_random_tensor(random, name, shape):
    """Return random weights, scaled so that earlier tokens affect the output and the logits are well separated."""
    values = random.standard_normal(shape, dtype=np.float32)
    if name.endswith("ssm_a"):
        return -0.02 * np.abs(values)  # the state decays over about 100 tokens
    if name in ("output_norm.weight", "token_embd_norm.weight"):
        return 3 * np.sign(values)  # mixed signs stop tied embeddings from echoing the last token
    if name.endswith(("norm.weight", "rope_freqs.weight")):
        return 1 + 0.1 * values
    if len(shape) == 1:
        return 0.1 * values
    return values * (1.5 if name.endswith(("attn_q.weight", "attn_k.weight")) else 1) / shape[-1] ** 0.5


def _write_vocabulary(writer, size, template, added):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *CHARACTERS]
    tokens += [f"▁w{index}" for index in range(len(tokens), size - len(added))]
    types = [gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *added])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * (len(tokens) - len(types)) + list(added.values()))
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    if template:
        writer.add_chat_template(template)
