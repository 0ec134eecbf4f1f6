"""Hugging Face checkpoints with tiny random weights. Only numpy is needed, so references.py builds the same ones."""

import json
import zlib

import numpy as np

VOCABULARY, WIDTH, HIDDEN, LAYERS, HEADS = 288, 64, 96, 2, 4
IDS = [(index * 37 + 11) % 256 for index in range(60)]

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "max_position_embeddings": 128,
}
LLAMA = SHAPE | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
QWEN2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "rope_theta": 1e6}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
BERT = SHAPE | {"architectures": ["BertModel"], "model_type": "bert"}
GENERATORS = {
    "llama": LLAMA,
    "llama-tied": LLAMA | {"tie_word_embeddings": True},
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "llama-theta": LLAMA | {"rope_theta": 500.0},
    "llama-linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama-dynamic": LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "llama-yarn": LLAMA | {"rope_scaling": YARN},
    "llama-yarn-attention": LLAMA | {"rope_scaling": YARN | {"attention_factor": 1.4}},
    "llama-llama3": LLAMA | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    "llama-parameters": LLAMA | {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500.0}},
    "mistral": LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 64},
    "qwen2": QWEN2,
    "qwen2-yarn": QWEN2 | {"rope_scaling": YARN},
    "qwen3": QWEN2 | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32},
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": VOCABULARY}
    | {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_inner": HIDDEN, "n_positions": 128},
}


def make_added_token(index, text, special=True):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": text, "special": special} | flags


def make_byte_tokenizer():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), "ab"]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            make_added_token(257 + index, f"<{name}>") for index, name in enumerate(["begin", "end", *"123456"])
        ],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": {text: index for index, text in enumerate(tokens)}, "merges": ["a b"]},
    }


def write_checkpoint(directory, config=LLAMA, *, tokenizer=None, tensors=None, stored="F32", files=None):
    """`files` maps the names of additional files to their text or JSON contents."""
    contents = {"config.json": config, "tokenizer.json": tokenizer or make_byte_tokenizer(), **(files or {})}
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    write_safetensors(directory / "model.safetensors", make_weights(config) if tensors is None else tensors, stored)
    return directory


def write_safetensors(path, tensors, stored="F32"):
    header, body = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        if stored == "BF16":
            data = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            data = values.astype({"F32": "<f4", "F16": "<f2", "I8": "i1"}[stored]).tobytes()
        header[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def make_weights(config):
    shapes = {"gpt2": _list_gpt2_shapes, "bert": _list_bert_shapes}.get(config["model_type"], _list_llama_shapes)(
        config
    )
    return {name: _make_tensor(name, shape) for name, shape in shapes.items()}


def _make_tensor(name, shape):
    # Unlike the newer generators, RandomState guarantees the same sequence in every numpy version.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = values / 8 if len(shape) == 2 else values / 5 + name.endswith("weight")
    return values.astype(np.float32)


def _list_llama_shapes(config):
    kind, width, hidden = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // HEADS)
    queries, keys = HEADS * head, config["num_key_value_heads"] * head
    block = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    biased = list(block)[: 3 if kind == "qwen2" else 7 if config.get("attention_bias") else 0]
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    if kind == "qwen3":
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes |= {f"model.layers.{layer}.{name}.bias": block[name][:1] for name in biased}
    return shapes


def _add_bias_shapes(layers, axis):
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    return shapes | {f"{name}.bias": (shape[axis],) for name, shape in layers.items()}


def _list_gpt2_shapes(config):
    block = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    block |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, HIDDEN), "mlp.c_proj": (HIDDEN, WIDTH)}
    layers = {f"h.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    tables = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (config["n_positions"], WIDTH)}
    return tables | _add_bias_shapes(layers | {"ln_f": (WIDTH,)}, -1)


def _list_bert_shapes(config):
    block = {f"attention.{name}": (WIDTH, WIDTH) for name in ["self.query", "self.key", "self.value", "output.dense"]}
    block |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN)}
    block |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    layers = {f"encoder.layer.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    rows = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    tables = {f"embeddings.{name}_embeddings.weight": (count, WIDTH) for name, count in rows.items()}
    return tables | _add_bias_shapes(layers | {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}, 0)
