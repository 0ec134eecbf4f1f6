"""The paths and name of a resolved model."""

from msgspec import Struct


class ModelFiles(Struct, frozen=True):
    name: str  # safe to show to clients: a hub id or a file name without its directory
    shards: list[str]  # the GGUF file, or its shards in order
    config_directory: str | None = None  # contains tokenizer.json and the other Hugging Face config files
    projector_path: str | None = None  # the mmproj GGUF file, for image or audio input
    max_embedding_tokens: int | None = None  # sentence-transformers' max_seq_length, where the model declares one
