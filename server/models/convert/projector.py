"""Conversion of SmolVLM's vision encoder and projector, which map an image tile to input embeddings."""

from gguf import MODEL_ARCH, GGUFWriter, VisionProjectorType

from ..hf_config import JsonObject
from .architectures import Architecture, make_unsupported_error

# transformers' defaults for keys that vision_config omits.
VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def _write_projector_metadata(writer: GGUFWriter, config: JsonObject) -> None:
    vision, preprocessor = VISION_DEFAULTS | config["vision_config"], config["preprocessor"]
    if vision["hidden_act"] != VISION_DEFAULTS["hidden_act"]:
        raise make_unsupported_error(f"the vision activation {vision['hidden_act']}")
    longest_edge = preprocessor["size"]["longest_edge"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["hidden_size"])
    writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_preproc_image_size(
        longest_edge if preprocessor.get("do_image_splitting", True) else vision["image_size"]
    )
    writer.add_vision_image_mean([float(value) for value in preprocessor["image_mean"]])
    writer.add_vision_image_std([float(value) for value in preprocessor["image_std"]])


PROJECTOR = Architecture(
    MODEL_ARCH.MMPROJ, _write_projector_metadata, drop_pattern=r"^(?!model\.(vision_model|connector)\.)"
)
