"""Tiny vision and audio models with random weights. Their output is noise that depends on the input."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.models.tiny import write_tiny_model

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant:"
WIDTH, INNER, EDGE, PATCH, MELS = 64, 96, 64, 8, 80


def write_multimodal_model(
    directory, vision="gemma3", with_audio=False, architecture="llama", quantized=False, **options
):
    """Write a model and its projector to `directory`, and return the model's path.

    An image's tokens attend to each other under gemma3 and gemma4uv, and have 2D positions under qwen2vl_merger.
    """
    writer, shapes = gguf.GGUFWriter(directory / "mmproj-tiny.gguf", "clip"), {}
    if vision:
        shapes |= _describe_encoder(writer, "vision", vision) | _describe_vision_projector(writer, vision)
    if with_audio:
        shapes |= _describe_encoder(writer, "audio", "qwen2a") | _describe_audio_projector(writer)
    random = np.random.default_rng(1)
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        values = values if len(shape) > 1 else name.endswith("weight") + values / 10
        kind = Type.F16 if len(shape) == 3 else Type.Q8_0 if quantized and ".blk." in name and shape[1:] else Type.F32
        kind = Type.F32 if name == "v.position_embd.weight" else kind
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return write_tiny_model(directory / "tiny.gguf", architecture, template=TEMPLATE, **options)


def _describe_encoder(writer, modality, kind):
    writer.add_bool(f"clip.has_{modality}_encoder", True)
    writer.add_string(f"clip.{modality}.projector_type", kind)
    sizes = {"embedding_length": INNER, "feed_forward_length": 2 * INNER, "projection_dim": WIDTH}
    for key, size in (sizes | {"block_count": 1, "attention.head_count": 1}).items():
        writer.add_uint32(f"clip.{modality}.{key}", size)
    writer.add_float32(f"clip.{modality}.attention.layer_norm_epsilon", 1e-6)
    block = {f"attn_{name}": (INNER, INNER) for name in ("q", "k", "v", "out")}
    block |= {"ln1": (INNER,), "ln2": (INNER,), "ffn_up": (2 * INNER, INNER), "ffn_down": (INNER, 2 * INNER)}
    parts = {f"{modality[0]}.blk.0.{name}": shape for name, shape in block.items()}
    return {name: shape for name, shape in _add_biases(parts).items() if name != "a.blk.0.attn_k.bias"}


def _describe_vision_projector(writer, kind):
    writer.add_vision_image_size(EDGE)
    writer.add_vision_patch_size(PATCH)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    shapes = {"v.patch_embd.weight": (INNER, 3, PATCH, PATCH)}
    if kind == "gemma3":
        writer.add_vision_projector_scale_factor(EDGE // PATCH // 4)  # 16 cells
        shapes["v.position_embd.weight"] = ((EDGE // PATCH) ** 2, INNER)
        return shapes | {"mm.input_projection.weight": (INNER, WIDTH), "mm.soft_emb_norm.weight": (INNER,)}
    if kind == "gemma4uv":  # one token for each 3 by 3 patches, and up to 1120 tokens
        pixels = 3 * (3 * PATCH) ** 2
        norms = {"v.patch_norm.1": (pixels,), "v.patch_norm.2": (INNER,), "v.patch_norm.3": (INNER,)}
        others = {"v.position_embd.weight": (2, 1120, INNER), "mm.input_projection.weight": (WIDTH, INNER)}
        return _add_biases(norms | {"v.patch_embd": (INNER, pixels)}) | others
    shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
    return shapes | _add_biases({"mm.0": (4 * INNER, 4 * INNER), "mm.2": (WIDTH, 4 * INNER)})


def _describe_audio_projector(writer):
    writer.add_audio_num_mel_bins(MELS)
    convolutions = {"a.conv1d.1.weight": (INNER, MELS, 3), "a.conv1d.2.weight": (INNER, INNER, 3)}
    biases = {"a.conv1d.1.bias": (INNER, 1), "a.conv1d.2.bias": (INNER, 1)}
    others = _add_biases({"mm.a.fc": (WIDTH, INNER), "a.post_ln": (INNER,)})
    return convolutions | biases | others | {"a.position_embd.weight": (1500, INNER)}


def _add_biases(parts):
    return {
        f"{name}.{end}": shape[:axes] for name, shape in parts.items() for end, axes in [("weight", 2), ("bias", 1)]
    }
