"""Tokenizers, chat templates and grammars. Runs in the tokenizer workers."""
