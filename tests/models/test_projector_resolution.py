import pytest

from server.engine.startup import start_runners
from server.errors import StartupError
from server.ipc.converter_messages import Repository
from server.ipc.engine_messages import EngineConfig
from server.models.model_selection import list_required_files, select_projector
from server.models.resolver import resolve_model
from tests.multimodal.tiny_multimodal import write_multimodal_model

MODEL = "Smol-VLM-2B-Q4_K_M.gguf"


@pytest.mark.parametrize(
    ("sibling_files", "expected"),
    [
        ([], None),
        (["mmproj-Smol-VLM-2B-f16.gguf", "mmproj-Smol-VLM-2B-Q8_0.gguf"], "mmproj-Smol-VLM-2B-Q8_0.gguf"),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "Smol-VLM-2B-UD-IQ2_XXS.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "._mmproj-Q8_0.gguf"], "mmproj-model-f16.gguf"),
        (["smol_vlm_2b.mmproj-f32.gguf", "mmproj-F16.gguf", "Other-Q8_0.gguf"], "smol_vlm_2b.mmproj-f32.gguf"),
        (["mmproj-F16.gguf", "Smol-VLM-2B-MXFP4_MOE.gguf", "Smol-VLM-2B-NVFP4.gguf"], "mmproj-F16.gguf"),
        (["mmproj-F16.gguf", "mtp-Smol-VLM-2B-Q8_0.gguf", "imatrix_unsloth.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16-2B.gguf", "mmproj-Q8_0.gguf"], "mmproj-model-f16-2B.gguf"),
        (["mmproj-model-f16-2B.gguf", "mmproj-model-f16-7B.gguf", "Smol-VLM-7B-Q8_0.gguf"], "mmproj-model-f16-2B.gguf"),
        (["mmproj-model-f16-2B.gguf", "Other-1.2B-Q8_0.gguf"], "mmproj-model-f16-2B.gguf"),
        (["mmproj-model-f16-2B.gguf", "Other-2B-Q8_0.gguf"], None),
        (["mmproj-model-f16-12B.gguf"], None),
        (["mmproj-Smol-VLM-7B-f16.gguf"], None),
        (["mmproj-F16.gguf", "Other-Q8_0.gguf"], None),
    ],
)
def test_only_the_models_own_projector_is_chosen(sibling_files, expected):
    files = [MODEL, *sibling_files]
    assert select_projector(files, MODEL) == expected
    for with_projector in (True, False):
        repository = Repository("org/repo", tag="Q4_K_M", with_projector=with_projector)
        assert list_required_files("it", files, repository, None, True) == [
            MODEL,
            *[expected] * bool(expected and with_projector),
        ]


def test_a_projector_is_found_beside_a_file_and_in_a_directory_unless_mmproj_overrides_it(tmp_path):
    model = write_multimodal_model(tmp_path)
    assert (
        resolve_model(str(model)).projector_path
        == resolve_model(str(tmp_path)).projector_path
        == str(tmp_path / "mmproj-tiny.gguf")
    )
    assert resolve_model(str(model), mmproj="none").projector_path is None
    with pytest.raises(StartupError, match=r"--mmproj .* is not a file"):
        resolve_model(str(model), mmproj=str(tmp_path / "missing.gguf"))


def test_a_projector_for_another_model_fails_startup_with_the_cause(tmp_path):
    model = resolve_model(str(write_multimodal_model(tmp_path, width=128)))
    with pytest.raises(StartupError, match=r"mmproj-tiny\.gguf with this model: .*mismatch.*--mmproj none"):
        start_runners(EngineConfig(thread_count=1, kernels="stock").with_model_files(model, None))
