"""Detokenization, stop strings, and the reasoning and tool-call parsers. Runs in the API server."""
