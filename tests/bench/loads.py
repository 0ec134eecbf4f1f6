"""The benchmark loads. Prompts are unique and completions end at EOS: repetition favors caching and speculation."""

import functools
import itertools
import json
import random
import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import jsonschema

from .client import measure_max_stream_gap, run_closed_loop, send_chat

WORDS_PER_TOKEN = 0.76  # of this prose, for SmolLM2
SUBJECTS = (
    *("tides", "sourdough bread", "the Roman calendar", "glaciers", "jazz", "vaccines", "chess openings"),
    *("coral reefs", "inflation", "suspension bridges", "honeybees", "the printing press", "black holes", "tea"),
    *("public libraries", "volcanoes", "bicycles", "sleep"),
)
QUESTION_TEMPLATES = (
    "Tell me about {}.",
    "What should a beginner know about {}?",
    "Write a paragraph on the history of {}.",
    "Explain {} to a curious child.",
    "What do people often get wrong about {}?",
)
RECORD_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "occupation": {"type": "string"},
        "married": {"type": "boolean"},
        "children": {"type": "integer"},
    },
    "required": ["name", "age", "city", "occupation", "married", "children"],
    "additionalProperties": False,
}


@functools.cache
def load_paragraphs():
    """Return the prose paragraphs of the language reference that ships with Python."""
    candidates = (
        " ".join(paragraph.split())
        for text in topics.values()
        for paragraph in text.split("\n\n")
        if paragraph[:1].isupper()
    )
    return [
        paragraph
        for paragraph in dict.fromkeys(candidates)
        if len(paragraph) > 150 and len(re.findall(r'[_"*=()]', paragraph)) < 7
    ]


class PromptGenerator:
    """Generates unique questions and prose, reproducibly for a `seed`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._paragraphs = itertools.cycle(self.random.sample(load_paragraphs(), len(load_paragraphs())))
        questions = [template.format(subject) for template in QUESTION_TEMPLATES for subject in SUBJECTS]
        self.questions = iter(self.random.sample(questions, len(questions)))

    def generate_prose(self, token_count):
        words = []
        while len(words) < token_count * WORDS_PER_TOKEN:
            words += next(self._paragraphs).split()
        return " ".join(words[: int(token_count * WORDS_PER_TOKEN)])

    def make_question(self):
        return make_user_message(next(self.questions))

    def make_summary_request(self, token_count):
        return make_user_message(f"{self.generate_prose(token_count)}\n\nSum this up.")


def make_user_message(text):
    return {"role": "user", "content": text}


async def count_completion_tokens(port, messages, max_tokens, **fields):
    return (await send_chat(port, messages, max_tokens, **fields)).token_count


def run_seeded_requests(port, client_count, conversations, max_tokens):
    """Return the tokens per second of one request for each of `conversations`, seeded with its index."""
    requests = [
        count_completion_tokens(port, messages, max_tokens, seed=index) for index, messages in enumerate(conversations)
    ]
    return run_closed_loop(client_count, requests)


def make_decode_load(client_count, request_count):
    def run_decode(port, generator):
        conversations = [[generator.make_question()] for _ in range(request_count)]
        return run_seeded_requests(port, client_count, conversations, max_tokens=96)

    return run_decode


def run_shared_prefix(port, generator):
    system_prompts = [f"You are a tutor. Your notes: {generator.generate_prose(800)}" for _ in range(2)]
    system_messages = [{"role": "system", "content": prompt} for prompt in system_prompts]
    conversations = [[system_messages[index % 2], generator.make_question()] for index in range(32)]
    return run_seeded_requests(port, 16, conversations, max_tokens=32)


def run_multi_turn(port, generator):
    async def run_conversation(passage, seed):
        messages, token_count = [], 0
        for question in (f"{passage}\n\nWhat is this about?", "Why does that matter?", "Give me an example."):
            completion = await send_chat(port, [*messages, make_user_message(question)], 32, seed=seed)
            messages += [make_user_message(question), {"role": "assistant", "content": completion.text}]
            token_count += completion.token_count
        return token_count

    return run_closed_loop(8, [run_conversation(generator.generate_prose(200), index) for index in range(20)])


def run_rewrite(port, generator):
    passages = [generator.generate_prose(140).replace(" the ", " teh ", 2) for _ in range(4)]
    prompts = [f"Correct the spelling in this passage, and write it out in full:\n\n{text}" for text in passages]
    return run_closed_loop(
        2, [count_completion_tokens(port, [make_user_message(prompt)], 160, temperature=0) for prompt in prompts]
    )


def run_json_schema(port, generator):
    async def extract_record(index):
        choose = generator.random.choice
        person = (
            f"Applicant {choose('ABCDEFGH')}{index} turned {generator.random.randint(21, 80)} last month, "
            f"and works as a {choose(['nurse', 'baker', 'pilot', 'teacher'])} "
            f"in {choose(['Lyon', 'Osaka', 'Quito', 'Leeds'])}. They are "
            f"{choose(['married', 'single'])} and have {choose(['no', 'two', 'three'])} children."
        )
        response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": RECORD_SCHEMA}}
        completion = await send_chat(
            port,
            [make_user_message(f"Extract a JSON record: {person}")],
            128,
            temperature=0,
            response_format=response_format,
        )
        try:
            jsonschema.validate(json.loads(completion.text), RECORD_SCHEMA)
        except (ValueError, jsonschema.ValidationError):
            return 0
        return 1

    return run_closed_loop(4, [extract_record(index) for index in range(16)])


def run_prefill(port, generator):
    conversations = [[generator.make_summary_request(500)] for _ in range(8)]
    return run_seeded_requests(port, 4, conversations, max_tokens=16)


def run_decode_stall(port, generator):
    decode_conversations = [[generator.make_question()] for _ in range(2)]
    prefill_messages = [generator.make_summary_request(2000)]
    return measure_max_stream_gap(port, decode_conversations, lambda: send_chat(port, prefill_messages, 1))


class Load(NamedTuple):
    run_clients: Callable  # (port, generator) -> an awaitable score
    seed_prefix: str  # selects the prompts; changing it invalidates the published figures


THROUGHPUT_LOADS = {
    "decode-1": Load(make_decode_load(1, 5), "solo"),
    "decode-2": Load(make_decode_load(2, 6), "pair"),
    "decode-4": Load(make_decode_load(4, 8), "four"),
    "decode-16": Load(make_decode_load(16, 32), "crowd"),
    "shared-prefix": Load(run_shared_prefix, "shared"),
    "multi-turn": Load(run_multi_turn, "turns"),
    "rewrite": Load(run_rewrite, "rewrite"),
    "json-schema": Load(run_json_schema, "extract"),
    "prefill": Load(run_prefill, "cold"),
}
LOADS = {**THROUGHPUT_LOADS, "decode-stall": Load(run_decode_stall, "stall")}


async def run_load(name, port, seed):
    await send_chat(port, [make_user_message("Hello.")], 4)  # warm-up
    return await LOADS[name].run_clients(port, PromptGenerator(f"{LOADS[name].seed_prefix} {seed}"))
