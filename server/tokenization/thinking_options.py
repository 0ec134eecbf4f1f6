"""Translate `enable_thinking` and `reasoning_effort` into the variables that one template reads."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..output.format_table import REASONING_FORMATS
from .format_detection import detect_start_state

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # ascending
# The first of these that changes the prompt turns thinking off, or as low as the template allows.
THINKING_SWITCHES: tuple[dict[str, Any], ...] = (
    {"enable_thinking": False},
    {"thinking_budget": 0},  # Seed-OSS
    {"thinking_mode": "disabled"},  # MiniMax M3
    {"thinking": False},  # Kimi K3
    {"disable_reasoning": True},  # Muse Spark
    {"reasoning_effort": "no_think"},  # Hy3
    {"reasoning_effort": "none"},  # Command, Inkling
    {"reasoning_effort": "low"},  # gpt-oss, K2 Horizon, Solar
)


class ThinkingOptions:
    def __init__(self, render: Callable[[dict[str, Any]], str]) -> None:
        """`render` returns the prompt of a fixed history with the given variables, or "" if the template raises."""
        self._render = render

    def translate_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        if variables.get("enable_thinking") is False:
            variables = self._off_switch | variables
            if variables.get("reasoning_effort") == "none" and "reasoning_effort" in self._off_switch:
                return variables | {"reasoning_effort": self._off_switch["reasoning_effort"]}
        effort = variables.get("reasoning_effort")
        if effort in EFFORTS and self._accepted_efforts:
            distances = {each: abs(EFFORTS.index(each) - EFFORTS.index(effort)) for each in self._accepted_efforts}
            return variables | {"reasoning_effort": min(distances, key=distances.__getitem__)}
        return variables

    @cached_property
    def _accepted_efforts(self) -> list[str]:
        """In descending order, so that the higher of two equally near efforts is chosen."""
        return [effort for effort in reversed(EFFORTS) if self._render({"reasoning_effort": effort})]

    @cached_property
    def _off_switch(self) -> dict[str, Any]:
        enabled = {"enable_thinking": True, "reasoning_effort": "high"}
        enabled_text = self._render(enabled)
        # gpt-oss's template writes any effort into the prompt, but the model knows only low, medium and high.
        if "EFFORT" in self._render({"reasoning_effort": "EFFORT"}):
            return {"reasoning_effort": "low"}
        return next((each for each in THINKING_SWITCHES if self._render(enabled | each) not in ("", enabled_text)), {})


def close_reasoning(source: str, prompt: str) -> str:
    """Close a reasoning block that `prompt` ends by opening. `source` is the template's."""
    name, start_state = detect_start_state(source, prompt)
    if start_state != "reasoning":
        return prompt
    markers = REASONING_FORMATS[name]
    has_compact_empty_block = markers.opener + markers.closer in source  # as Nemotron Nano's has, for /no_think
    return (prompt.rstrip() if has_compact_empty_block else prompt) + markers.closer
