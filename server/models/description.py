"""What the routes that list models say about one."""

import os
from pathlib import Path
from typing import NamedTuple

from ..ipc.model_files import ModelFiles
from .gguf_header import check_gguf

# The common values of llama_ftype. The gguf package has them all, but it would import numpy into the API server.
FILE_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M",
    13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K", 25: "IQ4_NL", 30: "IQ4_XS",
    32: "BF16", 38: "MXFP4_MOE",
}  # fmt: skip


class ModelDescription(NamedTuple):
    name: str
    byte_count: int
    modified_time: float
    architecture: str
    size_label: str  # such as "135M"
    file_type: str  # such as "Q4_K_M"


def describe_models(model: ModelFiles, embedding_model: ModelFiles | None) -> list[ModelDescription]:
    is_distinct = embedding_model is not None and embedding_model.name != model.name
    return [describe_model(files) for files in (model, embedding_model if is_distinct else None) if files]


def describe_model(files: ModelFiles) -> ModelDescription:
    headers = [check_gguf(Path(shard)) for shard in files.shards]
    parameter_count, file_type = sum(header.parameter_count for header in headers), headers[0].file_type
    return ModelDescription(
        files.name,
        byte_count=sum(header.file_size for header in headers),
        modified_time=os.path.getmtime(files.shards[0]),
        architecture=headers[0].architecture,
        size_label=f"{parameter_count / 1e9:.1f}B" if parameter_count >= 1e9 else f"{parameter_count / 1e6:.0f}M",
        file_type="unknown" if file_type is None else FILE_TYPE_NAMES.get(file_type, "unknown"),
    )
