import os

import h11
import pytest

from server.errors import StartupError
from server.http import static
from server.http.limits import BLOCK_BYTES
from server.http.static import PAGE_HEADERS, StaticFiles
from tests.http.sites import LARGE_BODY, build_request, serve_site, wait_until


@pytest.fixture
def web_directory(tmp_path):
    web_directory = tmp_path / ".cache" / "web"
    for name in ("index.html", "a b/index.html", "empty/.keep", ".env", ".git/config", "../web-2/key", "../secret"):
        (web_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (web_directory / name).write_text(name)
    return web_directory


@pytest.fixture
def site(web_directory):
    with serve_site(file_handler=StaticFiles(web_directory)) as site:
        yield site


def test_content_types(site, web_directory):
    content_types = {
        "a.js": "text/javascript; charset=utf-8",
        "a.mjs": "text/javascript; charset=utf-8",
        "a.CSS": "text/css; charset=utf-8",
        "a.svg": "image/svg+xml",
        "a.wasm": "application/wasm",
        "a.woff2": "font/woff2",
        "é.unknown": "application/octet-stream",
    }
    for name, content_type in content_types.items():
        (web_directory / name).touch()
        assert site.request(f"GET /{name.replace('é', '%C3%A9')}").headers["content-type"] == content_type


def test_directories(site):
    assert site.request("GET /?a=b").body == b"index.html"
    assert site.request("GET /a%20b/").body == b"a b/index.html"
    assert site.request("GET //a%20b?c").headers["location"] == "./a%20b/?c"
    assert site.request("GET /empty/").status == site.request("POST /nothing").status == 404
    assert site.request("POST /").status == 405


def test_etags(site, web_directory):
    etag = site.request("GET /").headers["etag"]
    for value in (etag, f'"other", W/{etag}', "*"):
        response = site.request("GET /", If_None_Match=value)
        assert (response.status, response.headers["etag"]) == (304, etag)
    (web_directory / "index.html").write_text("new")
    assert site.request("GET /", If_None_Match=etag).body == b"new"


@pytest.mark.parametrize("content", [b"ab", LARGE_BODY[: 3 * BLOCK_BYTES + 1]], ids=["small", "large"])
def test_a_file_is_cached_from_the_min_age_until_it_changes(web_directory, monkeypatch, content):
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: reads.append(arguments) or pread(*arguments))

    def is_read_from_disk(expected):
        reads.clear()
        assert site.request("GET /file").body == expected
        return bool(reads)

    with serve_site(file_handler=StaticFiles(web_directory)) as site:
        (web_directory / "file").write_bytes(content)
        monkeypatch.setattr(static, "MIN_CACHED_FILE_AGE", 600)
        assert is_read_from_disk(content) and is_read_from_disk(content)
        monkeypatch.setattr(static, "MIN_CACHED_FILE_AGE", -1)
        assert is_read_from_disk(content) and not is_read_from_disk(content)
        (web_directory / "new").write_bytes(content[::-1])
        (web_directory / "new").replace(web_directory / "file")
        assert is_read_from_disk(content[::-1])
        (web_directory / "file").unlink()
        assert site.request("GET /file").status == 404


def test_hidden_files_and_files_outside_the_directory_are_not_served(site, web_directory):
    links = {"out": "../secret", "up": "..", "twin": "../web-2/key", "env": ".env", "loop": "loop", "in": "index.html"}
    for name, target in links.items():
        (web_directory / name).symlink_to(target)
    os.mkfifo(web_directory / "pipe")
    paths = [
        "../secret",
        "%2e%2e/secret",
        "..%2fsecret",
        "a%20b/../../secret",
        str(web_directory.parent / "secret"),
        ".env",
    ]
    paths += [".git/config", "out", "up", "up/secret", "twin", "env", "loop", "pipe", "in%00", "a" * 5000, "in/x"]
    assert {path: site.request(f"GET /{path}").status for path in paths} == dict.fromkeys(paths, 404)
    assert site.request("GET /in").body == b"index.html"


def test_a_large_file_is_sent_with_backpressure(site, web_directory):
    (web_directory / "large.bin").write_bytes(LARGE_BODY)
    client = site.connect(build_request("GET /large.bin") + build_request("HEAD /large.bin"))
    wait_until(lambda: site.server.buffer_budget.used_bytes > 1000)
    assert site.server.buffer_budget.used_bytes < 1 << 20
    assert client.read_response().body == LARGE_BODY
    assert client.read_response("HEAD").headers["content-length"] == str(len(LARGE_BODY))


def test_a_file_that_changes_during_a_response_aborts_it(site, web_directory):
    (web_directory / "large.bin").write_bytes(LARGE_BODY)
    client = site.connect(build_request("GET /large.bin")).read_until(b"\r\n\r\n")
    (web_directory / "large.bin").write_bytes(LARGE_BODY[::-1])
    with pytest.raises(h11.RemoteProtocolError, match="without sending complete"):
        client.read_response()


def test_only_the_built_in_page_gets_the_strict_policy(site, web_directory):
    assert "content-security-policy" not in site.request("GET /").headers
    with serve_site(file_handler=StaticFiles(web_directory, PAGE_HEADERS)) as site:
        assert site.request("GET /").headers["content-security-policy"].startswith("default-src 'none'")


def test_a_missing_directory_is_a_startup_error(tmp_path):
    with pytest.raises(StartupError, match="does not exist"):
        StaticFiles(tmp_path / "missing")
