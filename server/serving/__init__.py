"""Admission, request state, and the clients of the engine and the tokenizer workers. Runs in the API server."""
