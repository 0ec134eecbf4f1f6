import re
from itertools import product
from typing import NamedTuple

from server.output.format_table import REASONING_FORMATS, TOOL_CALL_FORMATS, join_markers
from server.output.output_parser import OutputParser

MARKER_PATTERN = re.compile(r"\]<\]minimax\[>\[|｜DSML｜|<(?!/?｜DSML)[^<>$ ]+>|\[/?[A-Z_]+\]")
ALL_MARKUP = " ".join(join_markers(*names) for names in product(TOOL_CALL_FORMATS, REASONING_FORMATS))
MARKERS = sorted(set(MARKER_PATTERN.findall(ALL_MARKUP)))  # the special tokens of a vocabulary for every format


class JoinedOutput(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()  # each a name and its arguments


def join_deltas(deltas):
    """Return what a client has after it has concatenated a stream."""
    texts, calls = {"content": "", "reasoning": ""}, []
    for kind, text, call_index in deltas:
        assert text
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        else:
            texts[kind] += text
        assert kind in texts or call_index == len(calls) - 1
    return JoinedOutput(**texts, calls=tuple(map(tuple, calls)))


def parse_chunks(output_format, chunks, stop_strings=()):
    parser = OutputParser(output_format, stop_strings)
    return join_deltas([delta for chunk in chunks for delta in parser.feed(chunk)] + parser.feed("", is_final=True))


def split_randomly(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
