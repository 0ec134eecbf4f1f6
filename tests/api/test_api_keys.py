"""Authentication, and isolation between API keys."""

from tests.api.small_server import FIRST_KEY, SECOND_KEY


def test_every_route_but_health_and_the_page_requires_an_api_key(small_server):
    assert [small_server.get(path).status for path in ("/health", "/")] == [200, 200]
    for path, operations in small_server.get("/openapi.json", FIRST_KEY).json()["paths"].items():
        for method in operations.keys() - ({"get"} if path == "/health" else set()):
            assert small_server.request(method.upper(), path.replace("{name}", "a")).status == 401
    assert small_server.get("/info", {"Authorization": "Bearer # a comment"}).status == 401


def test_the_prefix_cache_is_separate_for_each_api_key(small_server):
    body = {"prompt": "A private prompt about tulips.", "max_tokens": 1}
    cached = [
        small_server.post("/generate", body, key).json()["usage"]["cached_tokens"]
        for key in (FIRST_KEY, SECOND_KEY, FIRST_KEY)
    ]
    assert cached[1] == 0 < cached[2]
    assert "tulips" not in small_server.read_log() and "secret" not in small_server.read_log()
