"""The input of one llama.cpp batch. Importing this loads no native code."""

from typing import NamedTuple


class ScheduledChunk(NamedTuple):
    """Consecutive `tokens` of one sequence, from offset `start`. The last `logit_rows` of them get logits."""

    seq_id: int
    start: int
    tokens: list[int]
    logit_rows: int
