"""Chat templates that a request supplies, with --allow-request-templates."""

from tests.api.small_server import FIRST_KEY


def test_a_request_template_receives_its_arguments_and_can_reject_the_request(small_server):
    body = {"messages": [{"role": "user", "content": "Hi"}], "pieces": True, "enable_thinking": False}
    template = {"chat_template": "{{ messages[0].content }} {{ enable_thinking }} {{ x }}"}
    response = small_server.post("/tokenize", body | template | {"chat_template_kwargs": {"x": 5}}, FIRST_KEY)
    assert "".join(response.json()["pieces"]) == "Hi False 5"
    rejected = small_server.post(
        "/v1/chat/completions", body | {"chat_template": "{{ raise_exception('No way') }}"}, FIRST_KEY
    )
    assert rejected.status == 400 and "No way" in rejected.json()["error"]["message"]
