"""A schemathesis hook that caps max_tokens, so that many requests run and a slow one indicates a hang."""

import schemathesis

GENERATION_PATHS = {"/generate", "/v1/completions", "/v1/chat/completions"}
MAX_TOKENS = 4


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path in GENERATION_PATHS and isinstance(case.body, dict):
        case.body.setdefault("max_tokens", None)
        for name in case.body.keys() & {"max_tokens", "max_completion_tokens"}:
            value = case.body[name]
            if value in (None, -1) or (isinstance(value, int | float) and MAX_TOKENS < value < 2**31):
                case.body[name] = MAX_TOKENS
