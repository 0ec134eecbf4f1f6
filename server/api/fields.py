"""The types and ranges of the request fields that several routes share. Null is the same as leaving a field out."""

from typing import Annotated, Any

from msgspec import Meta

from ..errors import build_field_error
from ..ipc.engine_messages import MAX_ENTROPY_NATS, MAX_TEMPERATURE

MAX_SEQUENCES = 2048  # choices or embedding inputs in one request
MAX_INT32 = 2**31 - 1
MIN_LOGIT_BIAS = -100.0

TokenId = Annotated[int, Meta(ge=0, le=MAX_INT32)]
Text = Annotated[str, Meta(min_length=1)]
Texts = Text | Annotated[list[Text | TokenId | Annotated[list[TokenId], Meta(min_length=1)]], Meta(min_length=1)]
MaxTokens = Annotated[int, Meta(ge=-1, le=MAX_INT32, description="-1: until the model stops or the context ends")]
TokenCount = Annotated[int, Meta(ge=0, le=MAX_INT32)]
Seed = Annotated[int, Meta(description="-1: random, as when left out")]
TopLogprobCount = Annotated[int, Meta(ge=0, le=20)]
TopK = Annotated[int, Meta(ge=-1, le=MAX_INT32, description="0 or -1: off")]
Probability = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=MAX_TEMPERATURE)]
Nats = Annotated[float, Meta(ge=0, le=MAX_ENTROPY_NATS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepeatPenalty = Annotated[float, Meta(ge=0.1, le=10)]
LogitBias = Annotated[float, Meta(ge=MIN_LOGIT_BIAS, le=100)]
StopString = Annotated[str, Meta(max_length=1000)]
StopStrings = Annotated[list[StopString], Meta(max_length=64)]


def normalize_seed(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def normalize_stop_strings(stop: str | list[str] | None) -> list[str]:
    """Return a list with no empty string, which would match at once."""
    return list(filter(None, [stop] if isinstance(stop, str) else stop or ()))


def matches_model_name(requested: str, served: str) -> bool:
    """Whether `requested` names the served model, in any letter case, with or without its organization."""
    return requested.casefold() in (served.casefold(), served.casefold().rpartition("/")[2])


def split_texts(texts: str | list[Any], param: str) -> list[str | list[int]]:
    """Return a list of inputs from any of OpenAI's four forms: a text, token ids, or a list of either."""
    if isinstance(texts, str) or all(type(item) is int for item in texts):
        return [texts]
    if any(type(item) is int for item in texts):
        raise build_field_error(param, "mixes token ids with texts or lists")
    if len(texts) > MAX_SEQUENCES:
        raise build_field_error(param, f"has {len(texts)} entries, and the limit is {MAX_SEQUENCES}")
    return texts
