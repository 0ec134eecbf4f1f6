"""The expansion of media parts, for templates that take string content, content parts or both."""

import pytest

from server.errors import RequestError
from server.ipc.tokenizer_messages import ChatPromptRequest
from server.tokenization.chat_prompt import tokenize_chat
from server.tokenization.chat_template import ChatTemplate
from server.tokenization.tokenizer_gguf import GgufTokenizer
from tests.models.tiny import write_tiny_model
from tests.multimodal.media_inputs import make_user_message

PARTS = "{% for p in m.content %}{{ '<unk>' if p.type == 'image' else p.text or '' }}{% endfor %}"
CONTENTS = {
    "strings only": "{{ m.content }}",
    "strings, joined": "{{ '' + m.content }}",
    "parts only": PARTS,
    "either": f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}",
}
IMAGE, AUDIO = {"type": "image"}, {"type": "audio"}
LAYOUTS = [[[1], 2, [2], 3], [4, [2]]]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return GgufTokenizer(str(write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")))


def tokenize_with_content(tokenizer, content, *messages, layouts=LAYOUTS, end="."):
    template = ChatTemplate(f"{{% for m in messages %}}{content}{{% endfor %}}{end}", {})
    return tokenize_chat(tokenizer, template, ChatPromptRequest(list(messages), media_layouts=layouts))


@pytest.mark.parametrize("shape", CONTENTS)
def test_each_media_item_expands_at_its_offset_and_text_stays_text(tokenizer, shape):
    prompt = tokenize_with_content(
        tokenizer, CONTENTS[shape], {"role": "user", "content": "a"}, make_user_message(IMAGE, "<unk>", AUDIO)
    )
    before, between, after = (tokenizer.encode_plain(text) for text in ("a", "<unk>", "."))
    assert prompt.tokens == [*before, 1, 0, 0, 2, 0, 0, 0, *between, 0, 0, 0, 0, 2, *after]
    assert prompt.media_spans == [
        (0, [(len(before) + 1, 2), (len(before) + 4, 3)]),
        (1, [(len(before + between) + 7, 4)]),
    ]


@pytest.mark.parametrize("content", ["", "{{ m.content * 2 }}"])
def test_a_template_that_drops_or_repeats_an_image_is_rejected(tokenizer, content):
    with pytest.raises(RequestError, match="have 2 media items, but the chat template renders"):
        tokenize_with_content(tokenizer, content, make_user_message(IMAGE, IMAGE))


def test_a_prompt_cannot_end_with_an_image(tokenizer):
    with pytest.raises(RequestError, match="text must follow"):
        tokenize_with_content(tokenizer, "{{ m.content }}", make_user_message(IMAGE), layouts=LAYOUTS[:1], end="")
