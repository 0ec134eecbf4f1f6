"""The engine's tests depend on these models, and would pass vacuously if a model ignored its context."""

import numpy as np
import pytest

from tests.models.loaded import compute_logits
from tests.models.tiny import VOCABULARY, write_tiny_model


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3", "mamba", "lfm2"])
def test_predictions_depend_on_tokens_long_before(tmp_path, architecture):
    path = write_tiny_model(tmp_path / "tiny.gguf", architecture)
    first, second, shared = np.random.default_rng(0).integers(3, VOCABULARY, (3, 40)).tolist()
    one, other = (compute_logits(path, start + shared)[-20:] for start in (first, second))
    assert np.isfinite(one).all()
    assert (one.argmax(1) != other.argmax(1)).sum() >= 4
    assert len(set(one.argmax(1))) >= 5
