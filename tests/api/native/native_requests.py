"""Requests to the native routes that must succeed."""


def generate_completion(server, body):
    response = server.post("/generate", body)
    assert response.status == 200, response.body
    return response.json()


def tokenize_text(server, text):
    return server.post("/tokenize", {"text": text}).json()["ids"]
