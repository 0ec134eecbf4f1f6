import pytest
from playwright.sync_api import expect

from tests import servers
from tests.diffusion import task
from tests.web.chat import EXPORT_V1_PATH

# Buffers the server's events. Each step() call forwards them up to the next canvas event.
BUFFER_CANVAS_EVENTS = """() => {
    const real = fetch;
    window.fetch = async (path, options) => {
        const response = await real(path, options);
        if (path !== "generate") return response;
        const events = (await response.text()).split(/(?<=\\n\\n)/);
        return new Response(new ReadableStream({start(stream) {
            options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
            window.step = () => {
                for (let event; (event = events.shift()); ) {
                    stream.enqueue(new TextEncoder().encode(event));
                    if (event.includes('"canvas"')) return JSON.parse(event.slice(6)).canvas;
                }
                stream.close();
            };
        }}));
    };
}"""
GET_RENDERED_PIECES = "all => all.map((piece) => (piece.matches('i') ? null : piece.textContent))"


@pytest.fixture(scope="module")
def diffusion_server(browser):
    """Server with a diffusion model that reverses digits and unmasks one token per step."""
    flags = ["--diffusion-eb-entropy-bound", 0, "--diffusion-eb-confidence", 0, "--diffusion-max-canvas", 12]
    with servers.start_server(*flags, "--diffusion-canvas", 10, "--kernels", "stock", model=task.SHIFTED) as running:
        yield running


def test_the_canvas_resolves_step_by_step_and_leaves_the_response(open_chat, diffusion_server):
    chat = open_chat(diffusion_server.url)
    chat.page.evaluate(BUFFER_CANVAS_EVENTS)
    chat.send("31415926")
    chat.page.wait_for_function("() => window.step")
    masks = []
    while canvas := chat.page.evaluate("step()"):
        expect(chat.response).to_contain_text(f"Step {canvas['step']} of at most 48")
        assert chat.response.locator(".canvas > *").evaluate_all(GET_RENDERED_PIECES) == ["", *canvas["pieces"]]
        expect(chat.body).to_be_hidden()
        masks.append(canvas["pieces"].count(None))
    assert masks[0] > 1 and masks == sorted(masks, reverse=True)
    assert chat.wait_for_response() == "62951413"
    expect(chat.body).to_be_visible()
    expect(chat.response.locator(".canvas")).to_be_empty()
    expect(chat.response.locator(".stats")).to_contain_text(f"{len(masks)} steps")


def test_stopping_keeps_only_the_settled_text(open_chat, diffusion_server):
    chat = open_chat(diffusion_server.url)
    chat.page.evaluate(BUFFER_CANVAS_EVENTS)
    chat.send("31415926")
    chat.page.wait_for_function("() => window.step")
    while (pieces := chat.page.evaluate("step()")["pieces"])[0] is None:
        pass
    expect(chat.response.locator(".canvas > *").nth(1)).to_have_text("6")
    chat.get_button("Stop").click()
    assert chat.wait_for_response() == "".join(pieces[: [*pieces, None].index(None)])
    expect(chat.response.locator(".canvas")).to_be_empty()


def test_settings_made_for_another_model_are_not_rejected(open_chat, diffusion_server):
    chat = open_chat(diffusion_server.url)
    chat.import_file(EXPORT_V1_PATH.read_bytes())  # its latest conversation has every setting
    chat.get_button("New conversation").click()
    chat.get_button("Settings").click()
    expect(chat.page.get_by_label("Repeat penalty")).to_be_hidden()
    chat.page.get_by_label("Steps").fill("3")
    chat.get_button("Done").click()
    assert chat.send_and_wait("2718") == "8172"
    [request] = chat.requests
    assert (request["max_tokens"], request["max_denoising_steps"], "repeat_penalty" in request) == (12, 3, False)
    expect(chat.response.locator(".stats")).to_contain_text("3 steps")


def test_a_request_built_for_the_previous_model_is_rebuilt(open_chat, create_context, diffusion_server, server):
    context = create_context()
    context.route("**/info", lambda route: route.fulfill(json=diffusion_server.get("/info").json()))
    chat = open_chat(server.url, context)
    chat.set_settings(max_tokens=2, temperature=0, max_denoising_steps=3)
    chat.page.route("**/generate", lambda route: (context.unroute("**/info"), route.continue_()))
    assert chat.send_and_wait("Hello")
    assert [("diffusion_visual" in sent, "max_denoising_steps" in sent) for sent in chat.requests] == [
        (True, True),
        (False, False),
    ]
