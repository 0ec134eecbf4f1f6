"""tokenweir's own response fields, which /generate and the OpenAI routes share: progress, timings and truncation."""

from typing import Any

from ..serving.events import CanvasProgress, ProgressEvent, QueueProgress, Timings, Usage


def format_progress(event: ProgressEvent, usage: Usage) -> dict[str, Any]:
    if isinstance(event, QueueProgress):
        return {"progress": {"stage": "queue", "position": event.position}}
    if isinstance(event, CanvasProgress):
        return {"canvas": event._asdict()}
    counts = {"read": event.prefilled_tokens, "total": event.total_tokens, "cached": event.cached_tokens}
    return {"progress": {"stage": "prompt", **counts}} | ({} if event.prefilled_tokens else format_truncation(usage))


def format_timings(timings: Timings) -> dict[str, float]:
    return {name: value for name, value in timings._asdict().items() if value is not None}


def format_truncation(usage: Usage) -> dict[str, Any]:
    """Return the field that says what `truncate` removed, or no field if it removed nothing."""
    if not usage.truncated_tokens and not usage.truncated_messages:
        return {}
    return {"truncated": {"messages": usage.truncated_messages, "tokens": usage.truncated_tokens}}
