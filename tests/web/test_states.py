import contextlib
import re

import pytest
from playwright.sync_api import expect

from tests import servers
from tests.models.tiny import write_tiny_model
from tests.servers import wait_until

FAST_START_FLAGS = ["--kernels", "stock"]  # skips kernel compilation
ENDLESS_REQUEST = {"prompt": "Count.", "max_tokens": -1, "ignore_eos": True}


@pytest.fixture(scope="module")
def small_queue_server(browser):
    with servers.start_server(*FAST_START_FLAGS, "--batch", 1, "--queue", 2, "--tokens", 8192) as running:
        yield running


@pytest.fixture(scope="module")
def small_context_server(browser):
    with servers.start_server(*FAST_START_FLAGS, "--tokens", 256) as running:
        yield running


@contextlib.contextmanager
def hold_requests(server, request_count):
    """Keep request_count endless requests running or queued, and yield their connections."""
    with contextlib.ExitStack() as stack:
        connections = []
        for sent_count in range(1, request_count + 1):
            connections.append(
                stack.enter_context(contextlib.closing(server.send("POST", "/generate", ENDLESS_REQUEST)))
            )
            wait_until(
                lambda sent_count=sent_count: (load := server.get_load())["running"] + load["waiting"] == sent_count
            )
        yield connections


def test_a_message_waits_for_the_model_to_load_and_outlives_the_server(open_chat):
    with servers.start_server(*FAST_START_FLAGS, wait=False) as server:
        [engine] = wait_until(lambda: server.find_children("engine"))
        engine.suspend()
        chat = open_chat(server.url)
        expect(chat.page.get_by_text("The model is loading.")).to_be_visible()
        chat.ignore_eos()
        chat.set_settings(temperature=0)
        chat.send("Tell a long story.")
        expect(chat.response).to_contain_text("Waiting for the model to load")
        engine.resume()
        partial_text = chat.wait_for_text(30)
        expect(chat.page.get_by_text("The model is loading.")).to_be_hidden()
    expect(chat.response).to_contain_text("The connection was lost before the response ended.")
    expect(chat.page.locator("#model")).to_contain_text("Offline")
    expect(chat.get_button("Continue")).to_be_visible()
    assert chat.wait_for_response().startswith(partial_text[:20])


def test_the_queue_position_counts_down(open_chat, small_queue_server):
    chat = open_chat(small_queue_server.url)
    chat.set_settings(max_tokens=200, temperature=0)  # a short request would bypass the queue
    with hold_requests(small_queue_server, 2) as (running, _):
        chat.send("Hello")
        expect(chat.response).to_contain_text("Number 2 in the queue")
        running.close()
        expect(chat.response).to_contain_text("Next in the queue")
    assert chat.wait_for_response()


def test_a_busy_server_is_retried_until_it_has_capacity_or_the_user_stops(open_chat, small_queue_server):
    chat = open_chat(small_queue_server.url)
    chat.set_settings(max_tokens=3, temperature=0)
    with hold_requests(small_queue_server, 3):
        chat.send("Hello")
        expect(chat.response).to_contain_text("The server is busy")
        chat.get_button("Stop").click()
        chat.get_button("Try again").click()
        expect(chat.response).to_contain_text("The server is busy")
    assert chat.wait_for_response()
    expect(chat.page.locator(".versions")).to_have_count(0)


def test_the_monitor_shows_the_load_and_throughput(open_chat, small_queue_server):
    chat = open_chat(small_queue_server.url)
    chat.get_button("Server").click()
    gauges = chat.page.locator("#gauges dd")
    with hold_requests(small_queue_server, 3):
        expect(gauges).to_have_text(["1 of 1", "2 of 2", re.compile(r"^[1-9][\d,]* of 8,192"), re.compile("^[1-9]")])
        expect(chat.page.locator("#chart polyline")).to_have_attribute("points", re.compile(r"58,.* 59,"))
        expect(chat.page.get_by_role("img", name=re.compile("peak [1-9]"))).to_be_visible()
    expect(gauges).to_have_text(["0 of 1", "0 of 2", "0 of 8,192", "0"])


def test_progress_through_a_long_prompt(chat):
    chat.send("The river runs over the weir. " * 400)
    expect(chat.response).to_contain_text(re.compile(r"Processing the prompt: [1-9][\d,]{2,} of 3,\d\d\d tokens"))
    expect(chat.response.get_by_role("progressbar")).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.get_button("Try again")).to_be_visible()


def test_offline_keeps_the_message_and_recovers(chat):
    chat.set_settings(max_tokens=3, temperature=0)
    chat.page.context.set_offline(True)
    chat.send_and_wait("First")
    chat.send_and_wait("Second")
    expect(chat.response).to_contain_text("The server cannot be reached.")
    expect(chat.page.locator("#server-notice")).to_contain_text("keeps trying")
    chat.page.context.set_offline(False)
    expect(chat.page.locator("#server-notice")).to_be_empty()
    chat.get_button("Try again").click()
    assert chat.wait_for_response()
    assert chat.requests[-1]["messages"] == [{"role": "user", "content": "First\n\nSecond"}]


def test_a_key_is_asked_for_and_kept_out_of_exports_and_curl(open_chat, tmp_path):
    key = "a-key-for-this-test"
    with servers.start_server(
        *FAST_START_FLAGS, "--api-key", key, model=write_tiny_model(tmp_path / "base.gguf")
    ) as server:
        chat = open_chat(server.url)
        chat.set_settings(max_tokens=3, temperature=0)
        chat.send_and_wait("Hello")
        field = chat.page.get_by_label("API key")
        field.fill("wrong")
        field.press("Enter")
        expect(chat.page.get_by_text("did not accept that key")).to_be_visible()
        field.fill(f" {key} ")
        field.press("Enter")
        expect(chat.response.locator(".stats")).to_be_visible()
        chat.reload_page()
        expect(field).to_be_hidden()
        chat.get_button("Settings").click()
        chat.get_button("Copy as curl").click()
        chat.get_button("Done").click()
        assert "$TOKENWEIR_API_KEY" in chat.read_clipboard()
        assert key not in chat.read_clipboard() + str(chat.export_conversations())

        other = open_chat(server.url, chat.page.context)  # the key stayed in its tab
        other.page.get_by_label("Remember").check()
        other.page.get_by_label("API key").fill(key)
        other.get_button("Use key").click()
        expect(open_chat(server.url, chat.page.context).page.locator("#model")).to_have_attribute("data-state", "ok")


def test_a_response_truncated_at_max_tokens_is_continued(chat):
    chat.set_settings(max_tokens=5, temperature=0)
    start = chat.send_and_wait("Tell a long story.")
    expect(chat.response).to_contain_text("cut short")
    chat.get_button("Continue").click()
    whole = chat.wait_for_response()
    assert chat.requests[1]["messages"][-1] == {"role": "assistant", "content": start}
    assert whole.startswith(start) and len(whole) > len(start)
    expect(chat.responses).to_have_count(1)
    expect(chat.page.locator(".versions")).to_have_count(0)


def test_a_full_context_offers_to_drop_old_turns_and_shows_which(open_chat, small_context_server):
    chat = open_chat(small_context_server.url)
    chat.set_settings(max_tokens=2, temperature=0, system="Be brief.")
    user_messages = [f"Note {n}: " + "word " * 55 for n in range(4)]
    for user_message in user_messages:
        chat.send_and_wait(user_message)
    expect(chat.response).to_contain_text("the first 4 messages")
    marked = chat.page.locator("article[data-mark='Would be left out']")
    expect(marked).to_have_count(4)
    chat.get_button("Show which").click()
    expect(marked.last).to_be_in_viewport()
    chat.get_button("Drop and continue").click()
    assert chat.wait_for_response()
    chat.reload_page()
    expect(chat.page.locator("article[data-mark='Left out of the context']")).to_have_count(4)
    chat.send_and_wait("More")
    for request in chat.requests[-2:]:
        assert [message["content"] for message in request["messages"][:2]] == ["Be brief.", user_messages[2]]


def test_a_message_too_long_by_itself_can_be_edited(open_chat, small_context_server):
    chat = open_chat(small_context_server.url)
    chat.send_and_wait("word " * 300)
    expect(chat.response).to_contain_text("would not make room")
    chat.get_button("Edit your message").click()
    expect(chat.page.get_by_role("textbox", name="Edit your message")).to_have_value("word " * 300)


def test_a_response_that_fills_the_context_continues_without_old_turns(open_chat, small_context_server):
    chat = open_chat(small_context_server.url)
    chat.set_settings(max_tokens=1, temperature=0)
    chat.send_and_wait("word " * 190)
    chat.set_settings(max_tokens=40)
    chat.ignore_eos()
    start = chat.send_and_wait("Tell a long story.")
    chat.get_button("Drop and continue").click()
    whole = chat.wait_for_response()
    assert whole.startswith(start) and len(whole) > len(start)


def test_a_conversation_too_large_to_send_offers_to_drop_old_turns(open_chat, tmp_path):
    model = write_tiny_model(tmp_path / "chat.gguf", template="{% for one in messages %}{{ one.content }}{% endfor %}")
    with servers.start_server(*FAST_START_FLAGS, "--max-body", 1024, model=model) as server:
        chat = open_chat(server.url)
        chat.set_settings(max_tokens=1, temperature=0)
        chat.send_and_wait("a" * 600)
        chat.send_and_wait("b" * 600)
        chat.get_button("Drop and continue").click()
        expect(chat.response).to_contain_text("to first token")
        assert chat.requests[-1]["messages"] == [{"role": "user", "content": "b" * 600}]


def test_a_model_without_a_chat_template_continues_the_text(open_chat, tmp_path):
    with servers.start_server(*FAST_START_FLAGS, model=write_tiny_model(tmp_path / "base.gguf")) as server:
        chat = open_chat(server.url)
        chat.set_settings(max_tokens=3, temperature=0)
        chat.send_and_wait("Once upon")
        expect(chat.response).to_contain_text("to first token")
        assert chat.requests[0]["prompt"] == "Once upon"
