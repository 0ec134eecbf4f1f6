"""Keep huggingface_hub's timeouts within the range that the operating system accepts."""

import os
from contextlib import suppress

TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000 - 1  # epoll takes an int32 of milliseconds: about 24 days


def clamp_hub_timeouts() -> None:
    """Call before importing huggingface_hub, which reads the variables once. A larger value raises OverflowError."""
    for variable in TIMEOUT_VARIABLES:
        with suppress(KeyError, ValueError):
            os.environ[variable] = str(min(int(os.environ[variable]), MAX_TIMEOUT_SECONDS))
