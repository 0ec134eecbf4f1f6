"""The fast paths of template rendering give the same results as the plain implementations."""

import copy

import jinja2.sandbox
import pytest

from server.tokenization.chat_template import ChatTemplate
from server.tokenization.special_tokens import render_and_encode
from tests.samples.workers import get_worker


@pytest.mark.parametrize(
    "read",
    [
        "m.role",
        "m.absent",
        "m.items",
        "m.update",
        "m.__class__",
        "m._own",
        "loop.last",
        "loop._iterable",
        "m.absent is defined",
        "m.role.strip('u')",
        "m.role.__class__",
        "namespace(a=1).a",
        "namespace(a=1).b",
        "namespace(_a=1)._a",
    ],
)
def test_attributes_read_as_in_jinjas_own_sandbox(read):
    messages = [{"role": "user", "content": "", "items": 1, "update": 2, "__class__": 3, "_own": 4}] * 2
    source = f"{{% for m in messages %}}{{{{ {read} }}}};{{% endfor %}}"
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(source).render(messages=messages)
    assert ChatTemplate(source, {}).render(messages, [], {}) == plain


@pytest.mark.parametrize("first", ["<", "\n", '"', "\\", "é"])
def test_escaping_handles_any_character_that_starts_a_control_token(first):
    tokenizer = copy.copy(get_worker().tokenizer)
    for cached in ("control_pattern", "escape_pattern", "control_first_characters"):
        vars(tokenizer).pop(cached, None)
    tokenizer.control_tokens = {f"{first}stop": -7}
    _, ids = render_and_encode(tokenizer, lambda data: f"{data[0]}{first}stop", [f"a{first}stop"])
    assert ids.count(-7) == 1
