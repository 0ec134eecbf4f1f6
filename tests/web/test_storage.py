import json

import pytest
from playwright.sync_api import expect

from tests.servers import wait_until
from tests.web.chat import DUMP_DATABASE, EXPORT_V1_PATH, FINISH_EVENT, Chat

# Creates a database with the version 1 schema, independently of the page's code.
SEED_DATABASE = """([conversations, version]) => new Promise((done) => {
    const opening = indexedDB.open("tokenweir", version);
    opening.onupgradeneeded = () => {
        const records = opening.result.createObjectStore("conversations");
        const texts = opening.result.createObjectStore("messages");
        for (const {messages, ...record} of conversations) {
            records.put(record, record.id);
            for (const message of messages) texts.put(message, [record.id, message.id]);
        }
    };
    opening.onsuccess = () => done(opening.result.close());
})"""


def load_export_v1():
    return json.loads(EXPORT_V1_PATH.read_bytes())


def index_by_id(export):
    return {c["id"]: {**c, "messages": {m["id"]: m for m in c["messages"]}} for c in export["conversations"]}


def create_seeded_context(create_context, server, version):
    context = create_context()
    page = context.new_page()
    page.goto(f"{server.url}/health")
    page.evaluate(SEED_DATABASE, [load_export_v1()["conversations"], version])
    return context


def assert_shows_version_1(chat):
    assert index_by_id(chat.export_conversations()) == index_by_id(load_export_v1())
    expect(chat.titles).to_have_text(["Weirs, café and 堰 🌊", "Interrupted"])
    chat.open_conversation("Weirs")
    expect(chat.user_messages).to_have_text(["What is a weir?", "How is its flow measured?"])
    expect(chat.responses.first).to_contain_text("A low dam that raises a river.")
    expect(chat.responses.first.locator(".versions")).to_have_count(0)
    expect(chat.page.locator("[data-mark]")).to_have_count(2)
    expect(chat.response).to_contain_text("1 / 2")
    expect(chat.message_box).to_have_value("And a sluice?")
    expect(chat.page.locator("article.user img")).to_have_js_property("naturalWidth", 8)
    chat.open_conversation("Interrupted")
    expect(chat.page.locator("#attached img")).to_have_js_property("naturalWidth", 8)


def test_a_version_1_export_opens_whole(chat):
    assert chat.import_file(EXPORT_V1_PATH.read_bytes()) == "Imported 2 conversations."
    chat.reload_page()
    assert_shows_version_1(chat)


def test_a_version_1_database_opens_whole(open_chat, create_context, server):
    assert_shows_version_1(open_chat(server.url, create_seeded_context(create_context, server, 1)))


def test_a_newer_database_is_reported_and_left_alone(open_chat, create_context, server):
    chat = open_chat(server.url, create_seeded_context(create_context, server, 99))
    before = chat.page.evaluate(DUMP_DATABASE)
    chat.send_with_mock_response("Still works")
    expect(chat.storage_alert).to_contain_text("a newer tokenweir")
    assert chat.page.evaluate(DUMP_DATABASE) == before


def test_a_draft_and_a_partial_response_survive_a_reload(chat, open_chat):
    chat.ignore_eos()
    chat.set_settings(temperature=0)
    chat.send("Tell a long story.")
    chat.message_box.fill("My next question")
    partial_text = chat.wait_for_text(40)
    chat.reload_page()
    assert chat.wait_for_response().startswith(partial_text)
    expect(chat.response).to_contain_text("The page closed before this response ended.")
    expect(chat.get_button("Continue")).to_be_visible()
    expect(chat.message_box).to_have_value("My next question")
    expect(open_chat(chat.page.url, chat.page.context).message_box).to_have_value("My next question")


def test_keys_typed_just_before_a_reload_are_stored_after_it(chat):
    chat.page.evaluate("() => { IDBObjectStore.prototype.put = () => {}; }")  # simulates a write lost on unload
    chat.page.evaluate("() => { Object.defineProperty(IDBTransaction.prototype, 'oncomplete', {set() {}}); }")
    chat.message_box.fill("Last words")
    chat.reload_page()
    expect(chat.message_box).to_have_value("Last words")
    assert "Last words" in chat.page.evaluate(DUMP_DATABASE)


def test_tokens_received_just_before_a_reload_are_stored_after_it(chat):
    chat.start_mock_response()
    chat.page.evaluate("() => { IDBObjectStore.prototype.put = () => {}; }")
    chat.emit_events({"text": "Last words"})
    expect(chat.body).to_have_text("Last words")
    chat.reload_page()
    assert chat.wait_for_response() == "Last words"
    assert "Last words" in chat.page.evaluate(DUMP_DATABASE)


def test_the_draft_of_a_new_conversation_outlives_its_tab(chat, open_chat, server):
    chat.message_box.fill("Half a thought")
    wait_until(lambda: "Half a thought" in chat.page.evaluate(DUMP_DATABASE))
    chat.page.close()
    later = open_chat(server.url, chat.page.context)
    later.open_conversation("Half a thought")
    expect(later.message_box).to_have_value("Half a thought")


@pytest.mark.parametrize("broadcast_enabled", [True, False], ids=["broadcast delivered", "broadcast lost"])
def test_two_tabs_in_one_conversation_overwrite_nothing(open_chat, create_context, server, broadcast_enabled):
    context = create_context()
    if not broadcast_enabled:
        context.add_init_script("BroadcastChannel.prototype.postMessage = () => {}")
    one = open_chat(server.url, context)
    one.send_with_mock_response("Shared response", "Shared question")
    wait_until(lambda: "Shared response" in one.page.evaluate(DUMP_DATABASE))
    two = open_chat(one.page.url, context)
    one.page.get_by_role("link").hover()
    one.get_button("Rename Shared question").click()
    one.page.keyboard.type("Renamed\n")
    one.start_mock_response("From one")
    one.emit_events({"text": "To one"})
    if broadcast_enabled:
        expect(two.response).to_contain_text("Being generated in another tab")
        expect(two.body).to_have_text("To one")
    two.send_with_mock_response("To two", "From two")
    one.emit_events({"text": ", in full"}, FINISH_EVENT)
    wait_until(lambda: "To one, in full" in one.page.evaluate(DUMP_DATABASE))
    for tab in [one, two]:
        tab.reload_page()
        [conversation] = tab.export_conversations()["conversations"]
        assert conversation["title"] == "Renamed"
        texts = {"Shared question", "Shared response", "From one", "To one, in full", "From two", "To two"}
        assert {message["content"] for message in conversation["messages"]} == texts


def test_search_finds_text_on_any_branch_and_opens_it(chat):
    chat.import_file(load_export_v1())
    search = chat.page.get_by_role("searchbox")
    search.fill("(.*")
    expect(chat.page.get_by_text("Nothing matches.")).to_be_visible()
    search.fill("SALMON")
    expect(chat.titles).to_have_count(1)
    chat.open_conversation("salmon")
    expect(chat.user_messages.last).to_have_text("Do salmon get past it?")


def test_delete_removes_from_storage_and_undo_restores_each(chat):
    chat.import_file(load_export_v1())
    for title in ["Interrupted", "Weirs, café and 堰 🌊"]:
        chat.open_conversation(title)
        chat.get_button(f"Delete {title}").click()
    expect(chat.titles).to_have_count(0)
    assert chat.page.evaluate(DUMP_DATABASE) == "[[],[]]"
    chat.get_button("Undo").click()
    chat.get_button("Undo").click()
    wait_until(lambda: "Count to ten" in chat.page.evaluate(DUMP_DATABASE))
    chat.reload_page()
    assert index_by_id(chat.export_conversations()) == index_by_id(load_export_v1())


def test_deleting_in_another_tab_stops_the_response(chat, open_chat, server):
    chat.ignore_eos()
    chat.send("Tell a story")
    chat.wait_for_text(1)
    other = open_chat(chat.page.url, chat.page.context)
    other.page.get_by_role("link").first.hover()
    other.get_button("Delete Tell a story").click()
    expect(chat.responses).to_have_count(0)
    wait_until(lambda: server.get_load()["running"] == 0)
    wait_until(lambda: chat.page.evaluate(DUMP_DATABASE) == "[[],[]]")


def test_an_exceeded_storage_quota_is_reported_and_nothing_is_lost(create_context, server):
    page = create_context().new_page()
    page.goto(f"{server.url}/health")
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    page.goto(server.url)
    chat = Chat(page).wait_until_ready()
    chat.send_with_mock_response("Precious")
    expect(chat.storage_alert).to_contain_text("storage is full")
    assert chat.export_conversations()["conversations"][0]["messages"][1]["content"] == "Precious"
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    chat.get_button("Save again").click()
    expect(chat.storage_alert).to_be_empty()
    chat.reload_page()
    expect(chat.body).to_have_text("Precious")


def test_import_adds_and_never_replaces(chat):
    older, changed = load_export_v1(), load_export_v1()
    del older["conversations"][0]["messages"][3:]
    older["conversations"][1]["messages"][1]["content"] = "One"
    for data in [older, load_export_v1(), older, load_export_v1()]:
        chat.import_file(data)
    assert index_by_id(chat.export_conversations()) == index_by_id(load_export_v1())
    changed["conversations"][1]["messages"][0]["content"] = "Count to five."
    chat.import_file(changed)
    first_messages = sorted(
        conversation["messages"][0]["content"] for conversation in chat.export_conversations()["conversations"]
    )
    assert first_messages == ["Count to five.", "Count to ten.", "What is a weir?"]


def test_a_file_saved_by_an_editor_or_a_later_release_imports_the_same(chat):
    data = load_export_v1()
    data["conversations"][0]["pinned"] = True
    data["conversations"][0]["messages"][0]["rating"] = {"stars": 5}
    data["conversations"][0]["messages"].reverse()
    text = json.dumps(data, indent="\t", sort_keys=True, ensure_ascii=False).replace("\n", "\r\n")
    assert chat.import_file(text.encode("utf-8-sig")) == "Imported 2 conversations."
    assert index_by_id(chat.export_conversations()) == index_by_id(data)


def test_a_bad_file_is_rejected_whole_with_its_cause(chat):
    def build_export_with_message(**fields):
        data = load_export_v1()
        data["conversations"][1]["messages"][0].update(fields)
        return data

    text = EXPORT_V1_PATH.read_text()
    for data, cause in [
        (b"", "not JSON"),
        (text[:900].encode(), "not JSON"),
        (text.encode("cp1252", "replace"), "UTF-8"),
        ([], "not an export of this page"),
        ({**load_export_v1(), "version": 2}, "needs a newer tokenweir"),
        ({**load_export_v1(), "conversations": [None]}, "conversations[0] must be an object"),
        (build_export_with_message(content=7), "conversations[1].messages[0].content must be text"),
        (build_export_with_message(stats={"tokens_per_second": "fast"}), "tokens_per_second must be a number"),
        (
            build_export_with_message(images=["http://127.0.0.1/a.png"]),
            "images must be a list of PNG or JPEG data URLs",
        ),
        (build_export_with_message(id="a1"), 'two messages with the id "a1"'),
        (build_export_with_message(parent="gone"), 'no message "gone"'),
        (build_export_with_message(parent="a1"), "a loop"),
    ]:
        assert cause in chat.import_file(data)
    expect(chat.titles).to_have_count(0)


def test_tabs_follow_each_others_draft_and_system_prompt(chat, open_chat):
    chat.send_with_mock_response("Hi")
    other = open_chat(chat.page.url, chat.page.context)
    chat.message_box.fill("One")
    expect(other.message_box).to_have_value("One")
    other.message_box.press_sequentially(" two")
    expect(chat.message_box).to_have_value("One two")
    chat.message_box.press("Enter")
    expect(other.message_box).to_have_value("")
    other.get_button("Settings").click()
    chat.set_settings(system="Be brief.", top_k=3)
    expect(other.page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(other.page.get_by_label("Top k")).to_have_value("3")


def test_conflicting_drafts_and_system_prompts_are_both_kept(open_chat, create_context, server):
    context = create_context()
    context.add_init_script("BroadcastChannel.prototype.postMessage = () => {}")
    one = open_chat(server.url, context)
    two = open_chat(one.page.url, context)
    for tab, name, settings in [(one, "one", {"top_k": 3}), (two, "two", {"seed": 7})]:
        tab.message_box.fill(f"Draft {name}")
        tab.set_settings(system=f"System {name}", **settings)
        wait_until(lambda name=name: f"System {name}" in one.page.evaluate(DUMP_DATABASE))
    for tab in [one, two]:
        tab.reload_page()
        expect(tab.message_box).to_have_value("Draft one\n\nDraft two")
        [conversation] = tab.export_conversations()["conversations"]
        assert conversation["settings"] == {"system": "System one\n\nSystem two", "top_k": 3, "seed": 7}


@pytest.mark.parametrize("typed_after_back", ["", "More"])
def test_delete_back_undo_restores_the_conversation_as_it_was(chat, typed_after_back):
    chat.import_file(load_export_v1())
    chat.open_conversation("Interrupted")
    chat.message_box.fill("Unsent")
    chat.set_settings(system="Its own prompt")
    expected = index_by_id(chat.export_conversations())
    conversation_id = chat.page.url.partition("#")[2]
    chat.page.get_by_role("link", name="Interrupted").hover()
    chat.get_button("Delete Interrupted").click()
    chat.page.go_back()
    chat.message_box.press_sequentially(typed_after_back)
    chat.get_button("Undo").click()
    expected[conversation_id]["draft"] = f"Unsent\n\n{typed_after_back}".strip()
    expect(chat.message_box).to_have_value(expected[conversation_id]["draft"])
    chat.reload_page()
    assert index_by_id(chat.export_conversations()) == expected
