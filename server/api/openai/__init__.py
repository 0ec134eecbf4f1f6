"""The adapter for OpenAI's routes."""
