import pytest

from server.models.resolver import resolve_model
from tests.engine.driver import open_model
from tests.models.tiny import write_tiny_model
from tests.servers import MODEL


@pytest.fixture(scope="package")
def tiny_path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", width=128, heads=4, kv_heads=2, dtype="q8_0")


@pytest.fixture(scope="package")
def tiny_model(tiny_path):
    """A model on the custom kernels, so that its results do not depend on the batch and can be compared exactly."""
    with open_model(tiny_path, "auto") as model:
        assert model.kernel_name != "stock", model.kernel_note
        yield model


@pytest.fixture(scope="module")
def real_model():
    with open_model(resolve_model(MODEL).shards[0], "auto") as model:
        yield model
