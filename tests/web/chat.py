"""Page object for the chat page, which drives it through its visible controls."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.servers import wait_until

EXPORT_V1_PATH = Path(__file__).with_name("export-v1.json")
FINISH_EVENT = {
    "finish_reason": "stop",
    "usage": {"prompt_tokens": 36, "completion_tokens": 58, "cached_tokens": 24},
    "timings": {"queue_ms": 0.1, "first_token_ms": 21.0, "tokens_per_second": 140.2},
}
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
DUMP_DATABASE = """async () => {
    const result = (request) => new Promise((done) => (request.onsuccess = () => done(request.result)));
    const database = await result(indexedDB.open("tokenweir"));
    const all = (name) => result(database.transaction(name).objectStore(name).getAll());
    return JSON.stringify(await Promise.all(["conversations", "messages"].map(all)));
}"""

# Mocks /generate with events that the test emits, for output that a tiny model cannot produce.
MOCK_GENERATE = """() => {
    const real = fetch;
    window.fetch = async (path, options) => {
        if (path !== "generate") return real(path, options);
        return new Response(new ReadableStream({start(stream) {
            options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
            window.emit = (event) => {
                stream.enqueue(new TextEncoder().encode(`data: ${JSON.stringify(event)}\\n\\n`));
                if (event.finish_reason) stream.close();
            };
        }}));
    };
}"""


class Chat:
    def __init__(self, page):
        self.page = page
        self.message_box = page.get_by_role("textbox", name="Message", exact=True)
        self.user_messages = page.locator("article.user .body")
        self.responses = page.locator("article.assistant")
        self.response = self.responses.last
        self.body = self.response.locator(".body")
        self.titles = page.locator("#conversations a > span")
        self.storage_alert = page.locator("#storage-notice[role=alert]")
        self.requests = []
        page.on("request", lambda sent: sent.url.endswith("/generate") and self.requests.append(sent.post_data_json))

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def wait_until_ready(self):
        expect(self.message_box).to_be_enabled()
        expect(self.page.locator("#model")).not_to_have_text("Connecting")
        return self

    def reload_page(self):
        self.page.evaluate(DUMP_DATABASE)  # waits for pending IndexedDB writes
        self.page.reload()
        self.wait_until_ready()

    def set_settings(self, **settings):
        self.get_button("Settings").click()
        for name, value in settings.items():
            self.page.locator(f"dialog [name={name}]").fill(str(value))
        self.get_button("Done").click()

    def send(self, text):
        self.message_box.fill(text)
        self.message_box.press("Enter")
        expect(self.message_box).to_have_value("")

    def wait_for_response(self):
        expect(self.response).to_have_attribute("aria-busy", "false")
        return self.body.inner_text()

    def send_and_wait(self, text):
        self.send(text)
        return self.wait_for_response()

    def ignore_eos(self):
        """Add ignore_eos to each request, so that the model generates until it is stopped."""

        def add_field(route):
            route.continue_(post_data=json.dumps({**route.request.post_data_json, "ignore_eos": True}))

        self.page.route("**/generate", add_field)

    def wait_for_text(self, characters):
        return wait_until(lambda: len(text := self.body.inner_text()) >= characters and text)

    def start_mock_response(self, user_message="Go on"):
        self.page.evaluate(MOCK_GENERATE)
        self.send(user_message)

    def emit_events(self, *events):
        self.page.evaluate("events => events.forEach(emit)", list(events))

    def send_with_mock_response(self, text, user_message="Go on"):
        self.start_mock_response(user_message)
        self.emit_events({"text": text}, FINISH_EVENT)
        self.wait_for_response()

    def read_clipboard(self):
        expect(self.page.locator("#announcer")).to_have_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def export_conversations(self):
        with self.page.expect_download() as download:
            self.page.locator("#export").click()
        return json.loads(download.value.path().read_bytes())

    def import_file(self, data):
        """Import data (bytes or a JSON value) and return the text of the resulting notice."""
        if self.get_button("Dismiss").is_visible():
            self.get_button("Dismiss").click()
        with self.page.expect_file_chooser() as chooser:
            self.get_button("Import").click()
        buffer = data if isinstance(data, bytes) else json.dumps(data).encode()
        chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": buffer})
        return self.page.locator("#list-notice p").inner_text()

    def open_conversation(self, title):
        self.page.get_by_role("link", name=title).click()
