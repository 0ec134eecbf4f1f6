"""Keeps the fuzz targets working between runs of `make fuzz`."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_passes_its_target(name):
    target, build_seeds = TARGETS[name]
    for seed in build_seeds():
        target(seed)
