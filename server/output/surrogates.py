"""Repairs JSON in which a client truncated a UTF-16 string between the two halves of a character."""

import re

LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"  # a high surrogate with no low one after it
    rb"|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F][0-9a-fA-F]{2})"  # a low surrogate with no high one before it
)


def replace_lone_surrogates(document: bytes) -> bytes:
    """Replace each escape of an unpaired surrogate in a JSON document with the escape of U+FFFD."""
    if b"\0" in document:  # invalid JSON in any case, which leaves NUL free as a sentinel
        return document
    # With escaped backslashes masked, every remaining backslash starts an escape, and no match needs a Python callback.
    masked = document.replace(b"\\\\", b"\0")
    return LONE_SURROGATE.sub(rb"\\ufffd", masked).replace(b"\0", b"\\\\")
