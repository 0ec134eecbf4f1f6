"""The engine process: runs all active requests in one llama.cpp context."""
