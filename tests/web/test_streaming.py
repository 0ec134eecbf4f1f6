import re

import pytest
from playwright.sync_api import expect

from tests.servers import wait_until
from tests.web.chat import FINISH_EVENT, PHONE

SECTION = """## Part {0}

A weir holds **water** back and lets `the rest` pass, as [part {0}](https://example.com/{0}) explains at length.

1. first, which is loose

2. second
   - nested

```python
def flow(head):

    return head * {0}
```

| gate | state |
|---|--:|
| {0} | open |

> Quoted
over two lines

"""
GET_SCROLL_OFFSETS = "s => [s.scrollTop, s.scrollHeight - s.clientHeight - s.scrollTop]"


def test_a_response_matches_the_server_output_and_shows_its_statistics(chat, server):
    chat.set_settings(temperature=0, max_tokens=6)
    chat.send_and_wait("Name a colour.")
    chat.send_and_wait("Name a fruit.")
    stored = chat.export_conversations()["conversations"][0]["messages"]
    assert chat.requests[1]["messages"] == [{"role": m["role"], "content": m["content"]} for m in stored[:3]]
    plain = server.post("/generate", {**chat.requests[1], "stream": False, "progress": False}).json()
    assert stored[3]["content"] == plain["text"]
    used = plain["usage"]["prompt_tokens"] + plain["usage"]["completion_tokens"]
    limit = server.get("/info").json()["limits"]["context_length"]
    figures = rf"[\d,.]+ m?s to first token [\d.]+ tokens/s [1-9]\d* cached {used} of {limit:,} context"
    expect(chat.response.locator(".stats")).to_have_text(re.compile(figures))


def test_stop_cancels_on_the_server_and_keeps_the_partial_response(chat, server):
    chat.ignore_eos()
    chat.set_settings(temperature=0)
    before = server.get_load()["generated_tokens"]
    chat.send("Tell a long story.")
    partial_text = chat.wait_for_text(40)
    chat.get_button("Stop").click()
    partial = chat.wait_for_response()
    assert partial.startswith(partial_text[:30])
    wait_until(lambda: server.get_load()["running"] == 0)
    assert server.get_load()["generated_tokens"] - before < 2000, "generation continued after Stop"
    expect(chat.response).to_contain_text("You stopped this response.")
    expect(chat.response.locator(".stats")).to_contain_text(re.compile("to first token.*tokens/s.*context"))
    chat.reload_page()
    assert chat.body.inner_text() == partial


def test_a_response_keeps_streaming_while_another_conversation_is_open(chat):
    chat.start_mock_response("First")
    chat.get_button("New conversation").click()
    chat.emit_events({"text": "Written meanwhile"}, FINISH_EVENT)
    expect(chat.responses).to_have_count(0)
    chat.open_conversation("First")
    assert chat.wait_for_response() == "Written meanwhile"


def test_a_long_response_parses_and_touches_only_its_last_block(chat):
    chat.start_mock_response()
    chat.emit_events(
        {"text": "".join(map(SECTION.format, range(150))) + "This last block is open"}
    )  # over 10,000 tokens
    expect(chat.body.locator("pre .kwd").last).to_be_attached()
    expect(chat.body).to_contain_text("This last block is open")
    chat.body.evaluate("""body => {
        window.touched = new Set();
        new MutationObserver((all) => all.forEach(({target}) => touched.add(target.textContent.slice(0, 15))))
            .observe(body, {subtree: true, childList: true, characterData: true, attributes: true});
        window.longest = 0;
        const sanitize = DOMPurify.sanitize;
        DOMPurify.sanitize = (html, options) => (longest = Math.max(longest, html.length), sanitize(html, options));
    }""")
    for word in [" and", " **grows**", " on"]:
        chat.emit_events({"text": word})
        expect(chat.body.locator("> p").last).to_contain_text(word.strip(" *"))
    assert 0 < chat.page.evaluate("longest") < 100
    chat.emit_events(FINISH_EVENT)
    chat.wait_for_response()
    assert chat.page.evaluate("[...touched]") == ["This last block"]


@pytest.mark.parametrize("size", [1, 7])
def test_markdown_rendered_incrementally_equals_markdown_rendered_at_once(chat, size):
    text = SECTION.format(1) + "Title\r\n===\r\n\r\n    indented\n\n    code\n\n- a\n\n- b\n\n***\n#tag\n" + "x" * 20
    whole, pieces = chat.page.evaluate(
        """async ([text, size]) => {
            const {createMarkdownRenderer} = await import("./js/markdown.js");
            const [whole, pieces] = [document.createElement("div"), document.createElement("div")];
            const show = createMarkdownRenderer(pieces);
            for (let end = 1; end < text.length + size; end += size) show(text.slice(0, end), true);
            createMarkdownRenderer(whole)(text, false);
            return [whole.innerHTML, pieces.innerHTML];
        }""",
        [text, size],
    )
    assert "<table" in whole
    assert pieces == whole


def test_auto_scroll_is_active_only_at_the_bottom(chat):
    scroller = chat.page.locator("#scroller")

    def append_lines(marker):
        chat.emit_events({"text": "line\n\n" * 40 + f"{marker}\n\n"})
        expect(chat.body).to_contain_text(marker)
        return scroller.evaluate(GET_SCROLL_OFFSETS)

    chat.start_mock_response()
    top, below = append_lines("one")
    assert top > 0 and below <= 1
    scroller.evaluate("s => s.scrollBy(0, -10)")  # even a small scroll disables auto-scroll
    assert append_lines("two")[0] == top - 10
    chat.get_button("Go to the latest message").click()
    assert append_lines("three")[1] <= 1
    scroller.evaluate("s => s.scrollTo(0, 100)")
    assert append_lines("four")[0] == 100
    scroller.evaluate("s => s.scrollTo(0, s.scrollHeight)")
    assert append_lines("five")[1] <= 1


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_the_layout_does_not_shift_when_a_response_ends(open_chat, server, device):
    chat = open_chat(server.url, **device)
    for reason, scrolled_up in [("stop", 0), ("length", 0), ("stop", 200)]:
        chat.start_mock_response()
        chat.emit_events({"reasoning_content": "Hm."}, {"text": SECTION.format(1) * 3 + "The end"})
        expect(chat.body).to_contain_text("The end")
        chat.page.locator("#scroller").evaluate("(s, up) => s.scrollBy(0, -up)", scrolled_up)
        before = chat.body.bounding_box()
        chat.emit_events({**FINISH_EVENT, "finish_reason": reason})
        chat.wait_for_response()
        assert chat.body.bounding_box() == before


def test_reasoning_is_collapsible_and_is_not_sent_back(chat):
    chat.start_mock_response()
    chat.emit_events({"reasoning_content": "Let me **think**."})
    expect(chat.response).to_contain_text("Thinking")
    chat.response.get_by_text("Reasoning").click()
    chat.emit_events({"reasoning_content": " Done."}, {"text": "Four."}, FINISH_EVENT)
    expect(chat.response.get_by_text("Let me think. Done.")).to_be_visible()
    chat.response.get_by_text("Reasoning").click()
    expect(chat.response.get_by_text("Let me think. Done.")).to_be_hidden()
    chat.reload_page()
    chat.set_settings(max_tokens=1)
    chat.send_and_wait("Sure?")
    assert chat.requests[0]["messages"][1] == {"role": "assistant", "content": "Four."}
