import http.server
import json
import random
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.servers import ROOT
from tests.web.chat import FINISH_EVENT, PHONE, Chat

HOSTILE_MARKDOWN = """<script>window.ran = 1</script>

<img src="URL/a.png" onerror="window.ran = 1"> <svg onload="window.ran = 1"><image href="URL/b.png"/></svg>

![image](URL/c.png) ![by reference][r] [![nested](URL/d.png)](URL/e) ![data](data:image/png;base64,AAAA)

[r]: URL/f.png

[one](javascript:window.ran=1) [two](JaVa&#x53;cript:window.ran=1) <javascript:window.ran=1> [three](/health)

<iframe src="URL/g"></iframe><link rel="stylesheet" href="URL/h.css"><style>@import "URL/i.css";</style>
<meta http-equiv="refresh" content="0;URL/j"><form id="composer"><button data-action="regenerate">x</button></form>

text <code><img/src="URL/k.png"></code> [title](URL "\\" onmouseover=\\"window.ran=1")

```"><img/src=URL/l.png>
</code></pre><script src="URL/m.js"></script>
```
"""


@pytest.fixture
def other_host():
    """A second origin on loopback, which records the requested paths."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            host.requested_paths.append(self.path)
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.requested_paths, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        yield host
        host.shutdown()


def test_tables_and_highlighted_code_with_a_copy_button(chat):
    code = 'def less(a, b):\n    return a < b  # "&amp;"'
    chat.send_with_mock_response(
        f"| gate | flow |\n|---|--:|\n| a<br>b | 1 |\n\n3. third\n\n- [x] done\n\n```Python\n{code}\n```"
    )
    expect(chat.body.get_by_role("columnheader")).to_have_text(["gate", "flow"])
    expect(chat.body.get_by_role("cell").last).to_have_attribute("align", "right")
    assert chat.body.get_by_role("cell").first.inner_text() == "a\nb"
    expect(chat.body.locator("ol")).to_have_attribute("start", "3")
    expect(chat.body.locator("ul")).to_have_text("☑ done")
    expect(chat.body.locator("pre .kwd")).to_have_text(["def", "return"])
    chat.get_button("Copy code").click()
    assert chat.read_clipboard() == code


def test_every_vendored_grammar_is_used(chat):
    names = [path.stem for path in (ROOT / "web/vendor/speed-highlight").glob("*.js") if path.stem != "tokenize"]
    sample = '+ a = "b" 1\n<p id="c">\n'
    chat.send_with_mock_response("".join(f"```{name}\n{sample}```\n" for name in [*names, "constructor", "unknown"]))
    expect(chat.body.locator("pre:has(span)")).to_have_count(len(names))
    assert set(chat.body.locator("pre").all_text_contents()) == {sample.strip()}


def test_hostile_text_is_inert_even_without_the_csp(open_chat, server, other_host):
    chat = open_chat(server.url, bypass_csp=True)
    text = HOSTILE_MARKDOWN.replace("URL", other_host.url)
    chat.set_settings(system=text)
    chat.start_mock_response(text)
    chat.emit_events({"reasoning_content": text}, {"text": text}, FINISH_EVENT)
    chat.wait_for_response()
    chat.response.get_by_text("Reasoning").click()
    expect(chat.response.locator("details")).to_contain_text("<script>window.ran = 1</script>")
    expect(chat.body).to_contain_text("<script>window.ran = 1</script>")
    assert chat.user_messages.text_content() == text
    expect(chat.body.get_by_role("link", name="Image: image")).to_have_attribute("rel", "noreferrer")
    inside = ":is(#messages, #conversations, #system, #title, #announcer)"
    expect(chat.page.locator(f"{inside} :is(script, img, image, iframe, link, style, meta, form)")).to_have_count(0)
    expect(chat.page.locator("[onerror], [onload], [onmouseover]")).to_have_count(0)
    links = chat.response.locator("a[href]").evaluate_all("all => all.map((link) => link.href)")
    assert links and all(link.startswith(other_host.url) for link in links)
    assert chat.page.evaluate("window.ran") is None
    assert other_host.requested_paths == []


def test_the_csp_blocks_injected_scripts_and_cross_origin_requests(browser, server, other_host):
    inject = """async (url) => {
        const loaded = (tag) => new Promise((done) => document.body.append(
            Object.assign(document.createElement(tag), {src: `${url}/${tag}`, onload: done, onerror: done})));
        document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = 1"}));
        await Promise.allSettled([loaded("img"), loaded("script"), fetch(`${url}/fetch`)]);
        return window.ran;
    }"""
    for bypass, ran, requested_paths in [(False, None, []), (True, 1, ["/fetch", "/img", "/script"])]:
        with browser.new_context(bypass_csp=bypass) as context:
            page = context.new_page()
            page.goto(server.url)
            assert (page.evaluate(inject, other_host.url), sorted(other_host.requested_paths)) == (ran, requested_paths)


def test_markdown_nested_too_deeply_is_still_shown(chat):
    chat.send_with_mock_response(">" * 20_000 + " deep")
    expect(chat.body).to_contain_text("deep")


def test_the_page_works_under_a_prefix_and_requests_nothing_outside_it(create_context, server):
    prefix, outside = f"{server.url}/tools/chat/", []

    def proxy_request(route):
        if route.request.url.startswith(prefix):
            route.fulfill(response=route.fetch(url=f"{server.url}/{route.request.url.removeprefix(prefix)}"))
        else:
            outside.append(route.request.url)
            route.abort()

    page = create_context().new_page()
    page.route("**/*", proxy_request)
    page.goto(prefix)
    chat = Chat(page).wait_until_ready()
    chat.set_settings(max_tokens=3, temperature=0)
    assert chat.send_and_wait("Hello")
    chat.send_with_mock_response("```js\nreturn\n```")
    expect(chat.body.locator(".kwd")).to_have_text("return")
    page.unroute_all(behavior="wait")
    assert outside == []


def test_the_page_assets_are_under_250_kb_and_each_library_has_its_licence():
    assets = [path for path in (ROOT / "web").rglob("*") if path.suffix in (".html", ".css", ".js", ".svg")]
    assert sum(path.stat().st_size for path in assets) < 250_000
    vendor = ROOT / "web/vendor"
    listed = {metadata["folder"] for metadata in json.loads((vendor / "versions.json").read_text()).values()}
    assert listed == {path.parent.name for path in vendor.glob("*/*.js")}
    assert listed == {path.parent.name for path in vendor.glob("*/LICENSE")}


# Renders each text at once and character by character, and returns the property of both elements.
RENDER_TEXTS = """async ([texts, property]) => {
    const {createMarkdownRenderer} = await import("./js/markdown.js");
    return texts.map((text) => [text.length, 1].map((step) => {
        const element = document.body.appendChild(document.createElement("div"));
        const render = createMarkdownRenderer(element);
        for (let end = step; end <= text.length; end += step) render(text.slice(0, end), step === 1);
        const result = element[property];
        element.remove();
        return result;
    }));
}"""
LITERAL_TEXTS = [
    *["5*4*3*2*1", "20~25 and 40~60", "a*b + c*d", "__init__", "<br>", "[Answer]: Paris", r"\( x \)", "86400."],
    *["2**3**4", "(a+b)*(c+d)*(e+f)", "5!*3*2", "2 *3*4", "~5 or 6~", "handlers[i](event)", ">= 5", "12\n+ 5"],
    *["Use <br> in __init__.py", r"\[ a_{i} *b* \{c\} \]", "x\n=\ny", r"\\host\share", "f(*args, **kwargs)"],
]


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice(["x", "n_1", "ab", "π", "7", "42", "3.5", "5!", "20%", "f(x)", "a[i]", "g[0](y)"])
    operator = rng.choice(["*", "*", "*", "**", "+", "-", "/", "^", "~", "=", "<", ">", "<=", "&", "|"])
    operands = [generate_expression(rng, rng.randrange(depth)) for _ in range(2)]
    return rng.choice(["{}", "{}", "({})"]).format(rng.choice([operator, operator, f" {operator} "]).join(operands))


def generate_prose(rng):
    words = ["so", "and", "is,", "café", "__init__", "snake_case", "<br>", "~5", "$3", "[note]:", r"\( y \)", "*.py"]
    terms = [rng.choice([rng.choice(words), generate_expression(rng, 3)]) for _ in range(rng.randint(1, 5))]
    return "".join(term + rng.choice([" ", " ", ". ", "\n", "\n\n"]) for term in terms)


def test_prose_and_arithmetic_lose_no_character(chat):
    rng = random.Random(0)
    # "7. " at the start of a line is a list item, whose number is a marker and not text.
    samples = [text for _ in range(200) if not re.search(r"^\d+\. ", text := generate_prose(rng), re.MULTILINE)]
    texts = LITERAL_TEXTS + samples
    for text, results in zip(texts, chat.page.evaluate(RENDER_TEXTS, [texts, "innerText"]), strict=True):
        assert [result.split() for result in results] == [text.split()] * 2


def test_intended_formatting_is_rendered(chat):
    expected = {
        "*a* _b_ (**c**) ~~d~~": "<em>a</em> <em>b</em> (<strong>c</strong>) <del>d</del>",
        "***a*** __b c__ **N**ame": "<em><strong>a</strong></em> <strong>b c</strong> <strong>N</strong>ame",
        "**5*4*3 = 60**": "<strong>5*4*3 = 60</strong>",
        "这是**重点**内容": "这是<strong>重点</strong>内容",
        r"\*a\* `b*c`": "*a* <code>b*c</code>",
    }
    results = chat.page.evaluate(RENDER_TEXTS, [list(expected), "innerHTML"])
    assert results == [[f'<p dir="auto">{html}</p>'] * 2 for html in expected.values()]


def test_list_numbers_are_shown_as_written_and_unclipped_on_a_phone(open_chat, server):
    chat = open_chat(server.url, **PHONE)
    chat.send_with_mock_response("86400. seconds\n1440. minutes")
    assert chat.body.locator("li").evaluate_all("items => items.map((item) => item.value)") == [86400, 1440]
    expect(chat.body.locator("li").first).to_have_css("list-style-position", "inside")
