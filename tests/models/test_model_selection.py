import pytest

from server.errors import StartupError
from server.ipc.converter_messages import Repository
from server.models.model_selection import parse_repository, select_model_files

SPLIT = ["big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m.Q4_K_S.gguf", "m-q8_0.gguf", "m-fp16.gguf", "m-BF16.gguf", "mmproj-m-Q8_0.gguf", *SPLIT]
VARIANTS = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-Q4_K_M.gguf"]
SAFETENSORS = ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.mark.parametrize(
    ("spec", "revision", "tag"),
    [
        ("org/repo-1.5", "main", None),
        ("org/repo-1.5/", "main", None),
        ("org/repo-1.5:latest", "main", None),
        ("org/repo-1.5:Q4_K_M", "main", "Q4_K_M"),
        ("org/repo-1.5@refs/pr/3:q8_0", "refs/pr/3", "q8_0"),
        ("hf.co/org/repo-1.5:Q4_K_M", "main", "Q4_K_M"),
        ("hf://org/repo-1.5", "main", None),
        ("https://huggingface.co/org/repo-1.5?library=transformers#usage", "main", None),
        ("https://huggingface.co/org/repo-1.5/tree/main", "main", None),
        ("https://huggingface.co/org/repo-1.5/tree/refs%2Fpr%2F3/big/", "refs/pr/3", "big"),
        ("https://huggingface.co/org/repo-1.5/blob/main/model.safetensors", "main", None),
        ("https://huggingface.co/org/repo-1.5/resolve/v2/big/my%20m.gguf?download=true", "v2", "big/my m.gguf"),
    ],
)
def test_hub_ids_and_urls_are_parsed(spec, revision, tag):
    assert parse_repository(spec) == Repository("org/repo-1.5", revision, tag)


@pytest.mark.parametrize("spec", ["", "gpt2", "./a/b", "../b", "/a/b", "a/b/c", "models/m.GGUF", "https://x.test/a/b"])
def test_a_mistyped_path_is_not_sent_to_the_hub(spec):
    assert parse_repository(spec) is None


@pytest.mark.parametrize(
    ("files", "tag", "dtype", "expected"),
    [
        (GGUFS, None, None, ["m-q8_0.gguf"]),
        (GGUFS[:2], None, None, ["m-Q4_K_M.gguf"]),
        (GGUFS, "q4_k_s", None, ["m.Q4_K_S.gguf"]),
        (GGUFS, "F16", None, ["m-fp16.gguf"]),
        (GGUFS, None, "bf16", ["m-BF16.gguf"]),
        (GGUFS, "Q6_K", None, SPLIT),
        (GGUFS, SPLIT[1], None, SPLIT),
        (GGUFS, "big", None, SPLIT),
        (["only.gguf", "._only.gguf", "mmproj.gguf", "config.json"], None, None, ["only.gguf"]),
        ([*SAFETENSORS, *GGUFS, "onnx/config.json", "consolidated.safetensors"], None, "q8_0", SAFETENSORS),
        (SAFETENSORS + GGUFS, "Q8_0", None, ["m-q8_0.gguf"]),
        (SAFETENSORS, "Q4_K_M", None, SAFETENSORS),
        *(
            (["m-MXFP4.gguf", f"{head}-m-Q8_0.gguf", f"{head}-m-BF16.gguf"], None, None, ["m-MXFP4.gguf"])
            for head in ("eagle3", "mtp", "dflash", "dspark", "MTP/mtp", "imatrix")
        ),
        (["m-Q8_0.gguf", "m-mtp-Q8_0.gguf"], "Q8_0", None, ["m-Q8_0.gguf"]),
        (["m-Q8_0.gguf", "m-mtp-Q8_0.gguf"], "m-mtp-Q8_0.gguf", None, ["m-mtp-Q8_0.gguf"]),
        (["m-mtp-Q8_0.gguf", "m-mtp-Q4_0.gguf"], None, None, ["m-mtp-Q8_0.gguf"]),
        (["m-MTP-Q8_0.gguf", "m-Q4_0.gguf"], None, None, ["m-MTP-Q8_0.gguf"]),
        ([*SAFETENSORS, "mtp-m-Q8_0.gguf"], "Q8_0", None, SAFETENSORS),
        (VARIANTS, None, None, ["m-Q4_K_M.gguf"]),
        (VARIANTS, "Q4_K_M", None, ["m-Q4_K_M.gguf"]),
        (VARIANTS, None, "q4_k_m", ["m-Q4_K_M.gguf"]),
        (VARIANTS, "UD-Q4_K_M", None, ["m-UD-Q4_K_M.gguf"]),
        (["m-UD-Q4_K_M.gguf", "m-Q2_K.gguf"], "Q4_K_M", None, ["m-UD-Q4_K_M.gguf"]),
        (GGUFS, None, "unquantized", ["m-BF16.gguf"]),
        (GGUFS[:3], None, "unquantized", ["m-q8_0.gguf"]),
    ],
)
def test_model_files_are_selected_by_tag_and_dtype(files, tag, dtype, expected):
    assert select_model_files("here", files, tag, dtype) == expected


@pytest.mark.parametrize(
    ("files", "tag", "message"),
    [
        (GGUFS, "Q4_K", "no GGUF file for Q4_K. Name one of: .*m-Q4_K_M.gguf"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], None, "several GGUF files. Name one of: a-Q8_0.gguf, b-Q8_0.gguf"),
        (["a-Q8_0.gguf", "b-UD-Q8_0.gguf"], None, "several GGUF files"),
        (["m-MXFP4.gguf", "eagle3-m-Q8_0.gguf"], "Q8_0", "no GGUF file for Q8_0"),
        (["a.gguf", "b.gguf"], None, "several GGUF files"),
        (SAFETENSORS, "Q2_K", "can be converted to: f32"),
        (["config.json", "pytorch_model.bin"], None, "save it as safetensors"),
    ],
)
def test_an_ambiguous_or_missing_selection_is_rejected(files, tag, message):
    with pytest.raises(StartupError, match=message):
        select_model_files("here", files, tag, None)
