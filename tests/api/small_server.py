"""A real server with a KV cache of 256 tokens, two API keys, an embedding model and request templates."""

from tests import servers

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FIRST_KEY = {"Authorization": "Bearer first-secret"}
SECOND_KEY = {"Authorization": "Bearer second-secret"}


def start_small_server(directory):
    """The first key comes from the environment, and the second from a file with a BOM, CRLF and a comment."""
    key_file = directory / "keys.txt"
    key_file.write_bytes(b"\xef\xbb\xbf second-secret \r\n\r\n# a comment\r\n")
    flags = ["--tokens", 256, "--batch", 4, "--queue", 4, "--embedding-model", EMBEDDING_MODEL]
    flags += ["--allow-request-templates", "--api-key-file", key_file]
    return servers.start_server(*flags, env={"TOKENWEIR_API_KEY": "first-secret"})
