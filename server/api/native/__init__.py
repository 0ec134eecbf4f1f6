"""The adapter for tokenweir's own routes."""
