import json
import subprocess

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.web.chat import EXPORT_V1_PATH, FINISH_EVENT, MOCK_GENERATE, PHONE


def test_enter_sends_and_shift_enter_breaks_a_line(chat):
    chat.set_settings(max_tokens=1)
    chat.message_box.press("Enter")
    chat.message_box.press_sequentially("one")
    chat.message_box.press("Shift+Enter")
    chat.message_box.press_sequentially("two")
    chat.message_box.press("Enter")
    chat.wait_for_response()
    assert [request["messages"] for request in chat.requests] == [[{"role": "user", "content": "one\ntwo"}]]


def test_enter_that_confirms_a_composition_does_not_send(chat):
    devtools = chat.page.context.new_cdp_session(chat.page)
    devtools.send("Input.imeSetComposition", {"text": "せき", "selectionStart": 2, "selectionEnd": 2})
    enter = {"type": "rawKeyDown", "key": "Enter", "code": "Enter"}
    devtools.send("Input.dispatchKeyEvent", {**enter, "windowsVirtualKeyCode": 13})
    devtools.send("Input.insertText", {"text": "堰"})
    devtools.send("Input.dispatchKeyEvent", {**enter, "windowsVirtualKeyCode": 229})  # Safari's order
    expect(chat.message_box).to_have_value("堰")
    expect(chat.user_messages).to_have_count(0)
    chat.message_box.press("Enter")
    expect(chat.user_messages).to_have_text(["堰"])


def test_enter_during_a_response_keeps_what_was_typed(chat):
    chat.start_mock_response()
    chat.message_box.fill("Next")
    chat.message_box.press("Enter")
    expect(chat.message_box).to_have_value("Next")
    expect(chat.response).to_have_attribute("aria-busy", "true")


def test_edit_and_regenerate_keep_the_earlier_branches(chat):
    chat.set_settings(max_tokens=4, temperature=0)
    first = chat.send_and_wait("Name a colour.")
    chat.send_and_wait("Why?")
    chat.get_button("Regenerate").first.click()
    chat.wait_for_response()
    expect(chat.user_messages).to_have_text(["Name a colour."])
    expect(chat.response).to_contain_text("2 / 2")
    chat.get_button("Edit").click()
    editor = chat.page.get_by_role("textbox", name="Edit your message")
    editor.fill("Name a fruit.")
    chat.reload_page()
    editor.press("Enter")
    chat.wait_for_response()
    assert chat.requests[-1]["messages"] == [{"role": "user", "content": "Name a fruit."}]
    chat.get_button("Previous version").click()
    chat.response.get_by_role("button", name="Previous version").click()
    expect(chat.user_messages).to_have_text(["Name a colour.", "Why?"])
    chat.reload_page()
    expect(chat.user_messages).to_have_text(["Name a colour.", "Why?"])
    expect(chat.responses.first.locator(".body")).to_have_text(first)


def test_settings_reach_the_server_and_the_next_conversation(chat, server):
    chosen = {"temperature": 0.1, "top_p": 0.5, "top_k": 3, "min_p": 0.2, "repeat_penalty": 1.1, "max_tokens": 2}
    chat.get_button("Settings").click()
    default_top_k = server.get("/info").json()["defaults"]["top_k"]
    expect(chat.page.get_by_label("Top k")).to_have_attribute("placeholder", str(default_top_k))
    chat.page.get_by_label("Temperature").fill("9")
    chat.get_button("Done").click()
    expect(chat.page.get_by_text("Give a number from 0 to 5.")).to_be_visible()
    chat.page.keyboard.press("Escape")
    chat.set_settings(**{**chosen, "temperature": "0,1"}, system="Be brief.", seed=0)
    chat.reload_page()
    chat.get_button("New conversation").click()
    assert chat.send_and_wait("Hello")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    assert chat.requests == [{**chosen, "seed": 0, "messages": messages, "stream": True, "progress": True}]


def test_copy_as_curl_makes_the_same_request(chat, tmp_path):
    text = 'It\'s "$HOME" `touch ran` $(touch ran) \\n é\nJSON\ntouch ran'
    chat.set_settings(system=text, temperature=0, max_tokens=4)
    chat.send_and_wait(text)
    chat.get_button("Settings").click()
    chat.get_button("Copy as curl").click()
    output = subprocess.run(["sh", "-c", chat.read_clipboard()], cwd=tmp_path, capture_output=True, text=True).stdout
    chat.get_button("Done").click()
    events = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("data: {")]
    response = chat.export_conversations()["conversations"][0]["messages"][1]
    assert "".join(event.get("text", "") for event in events) == response["content"]
    assert events[-1]["usage"]["prompt_tokens"] == response["stats"]["prompt_tokens"]
    assert list(tmp_path.iterdir()) == []


def test_copy_works_without_the_clipboard_object_of_secure_pages(chat):
    chat.send_with_mock_response("Some **text**")
    chat.page.evaluate("() => { window.kept = navigator.clipboard; delete Navigator.prototype.clipboard; }")
    chat.response.get_by_role("button", name="Copy message").click()
    expect(chat.page.locator("#announcer")).to_have_text("Copied")
    assert chat.page.evaluate("kept.readText()") == "Some **text**"


def test_the_keyboard_reaches_everything_and_the_response_is_announced(chat):
    keyboard = chat.page.keyboard

    def tab_to_and_press(name):
        for _ in range(30):
            keyboard.press("Shift+Tab")
            if chat.get_button(name).and_(chat.page.locator(":focus")).count():
                return keyboard.press("Enter")
        pytest.fail(f"{name} cannot be reached")

    expect(chat.message_box).to_be_focused()
    chat.start_mock_response("Hello")
    chat.emit_events({"progress": {"stage": "queue", "position": 3}})
    announcer = chat.page.locator("#announcer[aria-live=polite]")
    expect(announcer).to_have_text("Number 3 in the queue")
    chat.emit_events({"text": "Hello **there**."}, FINISH_EVENT)
    expect(announcer).to_have_text("Hello there.")
    tab_to_and_press("Regenerate")
    expect(chat.message_box).to_be_focused()
    keyboard.press("Escape")
    expect(announcer).to_have_text("You stopped this response.")
    tab_to_and_press("Previous version")
    expect(chat.get_button("Previous version")).to_be_focused()
    tab_to_and_press("Edit")
    keyboard.press("Escape")
    expect(chat.get_button("Edit")).to_be_focused()
    tab_to_and_press("Settings")
    keyboard.press("Escape")
    tab_to_and_press("Rename Hello")
    keyboard.type("Greeting\n")
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(chat.get_button("Undo")).to_be_focused()
    keyboard.press("Enter")
    expect(chat.titles).to_have_text(["Greeting"])


@pytest.mark.parametrize(
    "device", [{"color_scheme": "light"}, {"color_scheme": "dark", **PHONE}], ids=["desktop", "phone"]
)
def test_axe_finds_nothing_serious_and_nothing_overflows(open_chat, server, device):
    chat = open_chat(server.url, **device)

    def assert_accessible():
        violations = Axe().run(chat.page).response["violations"]
        serious = [one for one in violations if one["impact"] in ("serious", "critical")]
        assert [(one["id"], [node["html"] for node in one["nodes"]]) for one in serious] == []
        assert chat.page.locator("#scroller").evaluate(
            "s => s.scrollWidth <= s.clientWidth && s.clientWidth <= innerWidth"
        )

    assert_accessible()
    if "is_mobile" in device:
        chat.get_button("Conversations").click()
    chat.import_file(EXPORT_V1_PATH.read_bytes())
    assert_accessible()
    chat.open_conversation("Weirs")
    chat.get_button("Server").click()
    chat.get_button("Edit").first.click()
    chat.start_mock_response("w" * 300)
    wide = "wide_" * 60
    chat.emit_events(
        {"text": f"# Title\n[link](https://example.com) {wide}\n\n|a|\n|-|\n|{wide}|\n\n```js\nf('{wide}', 1) // c"}
    )
    expect(chat.body.locator(".cmnt")).to_be_attached()
    assert_accessible()
    chat.emit_events({"error": {"code": "engine_error", "message": "The engine stopped."}})
    expect(chat.response).to_contain_text("The engine stopped.")
    assert_accessible()
    chat.get_button("Settings").click()
    assert_accessible()
    chat.get_button("Done").click()
    if "is_mobile" in device:
        chat.get_button("Conversations").click()
    chat.open_conversation("Interrupted")  # its draft has an image
    chat.get_button("Continue").click()
    chat.emit_events({"canvas": {"step": 1, "max_steps": 9, "pieces": [wide, *[None] * 40]}})
    expect(chat.response).to_contain_text("Step 1")
    assert_accessible()


@pytest.mark.parametrize(("typed_limit", "expected_limit"), [("2,000", 2000), ("2,00", 40), ("2.5", 40)])
def test_a_rejected_setting_changes_nothing(chat, typed_limit, expected_limit):
    chat.set_settings(temperature=0.3, max_tokens=40)
    chat.get_button("Settings").click()
    for label, text in [("Temperature", "50"), ("Top p", "12"), ("Token limit", typed_limit)]:
        chat.page.get_by_label(label).clear()
        chat.page.get_by_label(label).press_sequentially(text)
    chat.page.keyboard.press("Escape")
    chat.send_with_mock_response("Hello")
    [conversation] = chat.export_conversations()["conversations"]
    assert conversation["settings"] == {"temperature": 0.3, "max_tokens": expected_limit}


def test_a_render_between_press_and_release_does_not_lose_the_click(chat):
    chat.page.evaluate(MOCK_GENERATE)
    chat.get_button("Send").hover()
    chat.message_box.fill("Hello")
    chat.page.mouse.down()  # blurs the message box, which saves the draft and requests a render
    chat.page.mouse.up()
    expect(chat.user_messages).to_have_text(["Hello"])

    chat.message_box.fill("Unsent")
    chat.page.mouse.down()
    chat.emit_events({"text": "Hi"}, FINISH_EVENT)  # Stop would become Send
    chat.page.mouse.up()
    chat.wait_for_response()
    expect(chat.message_box).to_have_value("Unsent")


def test_a_click_that_ends_a_rename_reaches_its_row(chat):
    chat.import_file(EXPORT_V1_PATH.read_bytes())
    chat.page.get_by_role("link", name="Weirs").hover()
    chat.get_button("Rename Weirs, café and 堰 🌊").click()  # its row is taller without the input, as it has a draft
    chat.page.keyboard.type("Dams")
    chat.page.get_by_role("link", name="Interrupted").click(position={"x": 20, "y": 4})
    expect(chat.page.locator("#title")).to_have_text("Interrupted")
    expect(chat.titles).to_have_text(["Dams", "Interrupted"])


def test_a_double_click_is_one_action(chat):
    chat.import_file(EXPORT_V1_PATH.read_bytes())
    chat.page.evaluate(MOCK_GENERATE)
    chat.message_box.fill("Hello")
    chat.get_button("Send").dblclick()
    chat.emit_events({"text": "Still streaming"})
    expect(chat.body).to_have_text("Still streaming")
    chat.message_box.fill("Unsent")
    chat.get_button("Stop").dblclick(delay=50)
    expect(chat.response).to_contain_text("You stopped this response.")
    expect(chat.message_box).to_have_value("Unsent")
    chat.page.get_by_role("link", name="Hello").hover()
    chat.get_button("Delete Hello").dblclick(delay=50)
    expect(chat.titles).to_have_count(2)
