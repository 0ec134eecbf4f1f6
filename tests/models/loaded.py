"""Inspect and evaluate a GGUF file with llama.cpp directly, without the server."""

from contextlib import closing

import llama_cpp
import numpy as np


def load_llama(path, **options):
    options = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "verbose": False} | options
    return closing(llama_cpp.Llama(str(path), **options))


def compute_logits(path, ids):
    """Return one row of logits for each position of `ids`."""
    with load_llama(path, logits_all=True) as model:
        model.eval(ids)
        return np.array(model.scores[: len(ids)])


def load_vocabulary(path):
    return load_llama(path, vocab_only=True)


def read_metadata(path):
    with load_vocabulary(path) as model:
        return model.metadata
