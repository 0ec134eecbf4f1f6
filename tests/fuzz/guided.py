"""Runs one target under atheris, which takes over the process. It writes to the working directory."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["server"]):
    from tests.fuzz.targets import TARGETS

if __name__ == "__main__":
    target, build_seeds = TARGETS[sys.argv[1]]
    corpus = Path("corpus")
    corpus.mkdir()
    for index, seed in enumerate(build_seeds()):
        (corpus / str(index)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), *sys.argv[2:]], target)
    atheris.Fuzz()
