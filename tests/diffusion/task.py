"""The task that the test models are trained on: reverse up to eight digits."""

import random
import zlib
from pathlib import Path

SHIFTED, UNSHIFTED = (Path(__file__).parent / name for name in ("shifted", "unshifted"))
MAX_DIGITS, CONTEXT_LENGTH = 8, 32
BEGIN, END, ANSWER, MASK = range(257, 261)


def make_digits(rng, length):
    return "".join(rng.choices("0123456789", k=length))


def is_held_out(text):
    """Return whether `text` is excluded from training, as a tenth of the inputs of three or more digits are."""
    return len(text) > 2 and zlib.crc32(text.encode()) % 10 == 0


def sample_held_out(count):
    rng, inputs = random.Random(1), {}
    while len(inputs) < count:
        if is_held_out(text := make_digits(rng, rng.randint(3, MAX_DIGITS))):
            inputs[text] = None
    return list(inputs)


def encode_digits(text):
    return [ord(character) - ord("!") for character in text]


def build_prompt(text):
    return [BEGIN, *encode_digits(text), ANSWER]
