"""Runs the examples of docs/clients.md unmodified."""

import re
from pathlib import Path

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

from tests import servers
from tests.clients.examples import EXAMPLES, run_example

NODE_DIRECTORY = Path(__file__).parent  # where Node finds its packages
RUN_BY_HAND = ("Codex", "Claude Code", "guidellm", "lm-eval")
ANSWER = r"The capital of France is Paris\..*"  # EOS after this is a near tie, which rounding decides
EXPECTED_OUTPUTS = {
    "curl": ANSWER,
    "requests": rf"{ANSWER}\n{ANSWER}",
    "openai for Python": ANSWER,
    "openai for Node": rf"{ANSWER}\n(stop|length)\n",
    "openai-agents": r"The capital of France is Paris\n",
    "pydantic-ai": ANSWER,
    "anthropic": ANSWER,
    "ollama": ANSWER,
    "LangChain": r"city='Paris'\n",
}


def test_every_example_is_short_and_has_a_test():
    assert set(EXAMPLES) == {*EXPECTED_OUTPUTS, "LangChain embeddings", *RUN_BY_HAND}
    assert max(code.count("\n") for _, code in EXAMPLES.values()) <= 15


@pytest.mark.parametrize("name", EXPECTED_OUTPUTS)
def test_an_example_prints_the_answer(server, name):
    assert re.fullmatch(EXPECTED_OUTPUTS[name], run_example(*EXAMPLES[name], server.port, NODE_DIRECTORY), re.DOTALL)


def test_langchain_finds_the_nearest_text():
    with servers.start_server(model="sentence-transformers/all-MiniLM-L6-v2") as server:
        assert (
            run_example(*EXAMPLES["LangChain embeddings"], server.port, NODE_DIRECTORY) == "Paris lies on the Seine.\n"
        )


def test_langchain_recognizes_a_prompt_that_does_not_fit(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused").invoke("word " * 5000)
