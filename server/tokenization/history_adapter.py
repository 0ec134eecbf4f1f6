"""Select the history rewrites that a template needs, by rendering short probe histories once.

A rewrite is enabled only if the template rejects a probe or omits some of its text, and the rewrite repairs that. A
history that has none of the features of those probes keeps its exact tokens.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..output.format_table import TOOL_CALL_FORMATS
from . import history_rewrites as rewrites
from .chat_history import THINKING_PART_KEY, MessageDict, ToolDict, inline_tools, shorten_call_ids
from .format_detection import RenderFunction, ToolSupport
from .tool_history import adapt_tool_history, split_parallel_calls

Rewrite = Callable[[list[MessageDict]], list[MessageDict]]
PROBE_WORD_PATTERN = re.compile(r"PROBE\d+[A-Z]")
PROBE_TOOL_NAMES = ("first_probe", "second_probe")
PROBE_SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any"}}, "required": []}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "PROBE0D", "parameters": PROBE_SCHEMA}}
    for name in PROBE_TOOL_NAMES
]


@dataclass(frozen=True, eq=False)
class Rule:
    rewrite: Rewrite
    probes: tuple[str, ...] = ()  # in the notation of build_probe


END_WITH_USER = Rule(rewrites.end_with_user, ("user assistant", "user call"))

# Both lists are in the order of application. Tools, calls and results are adapted between the two.
RULES_BEFORE_TOOLS = [
    Rule(rewrites.join_leading_system_messages, ("system system user",)),
    Rule(
        rewrites.fold_later_system_messages,
        ("system user assistant system user", "user system", "user call result system", "user call system result"),
    ),
    Rule(
        rewrites.convert_orphan_results,
        ("user orphan", "orphan user", "user assistant orphan", "user call result orphan", "user call orphan result"),
    ),
    Rule(rewrites.move_answered_call_content, ("user content_call result assistant user",)),
    Rule(rewrites.move_call_content, ("user content_call result",)),
    Rule(split_parallel_calls, ("user calls result result",)),
]
RULES_AFTER_TOOLS = [
    Rule(rewrites.move_system_to_first_user, ("system user",)),
    Rule(rewrites.add_missing_user, ("system", "assistant", "system call result")),
    Rule(rewrites.start_with_user, ("assistant user", "system assistant user", "call result assistant user")),
    END_WITH_USER,
    Rule(
        rewrites.alternate_roles,
        (
            "user user",
            "user assistant assistant user",
            "user call result user",
            "user call user",
            "user assistant call result assistant",
        ),
    ),
    Rule(partial(rewrites.fill_empty_content, role="user"), ("empty_user assistant user",)),
    Rule(partial(rewrites.fill_empty_content, role="assistant"), ("user empty_assistant user",)),
    Rule(rewrites.move_system_to_last_user, ("system user assistant",)),
    *(
        Rule(partial(rewrites.copy_reasoning, key=key), ("user reasoning_call result", "user reasoning_assistant"))
        for key in (THINKING_PART_KEY, "tool_plan", "reasoning")
    ),
    Rule(rewrites.add_empty_reasoning, ("user assistant user",)),
]


class HistoryAdapter:
    """Rewrites histories for one template, either with tools or without, since templates branch on that."""

    def __init__(self, render: RenderFunction, tool_support: ToolSupport, has_tools: bool) -> None:
        self._render, self._tool_support = render, tool_support
        self._probe_tools = PROBE_TOOLS if has_tools else []
        self._rules_before_tools: list[Rule] = []
        self._rules_after_tools: list[Rule] = []
        # In reverse order, so that each probe passes through the enabled rules that follow its own.
        for rule in reversed(RULES_AFTER_TOOLS):
            self._enable_if_needed(rule, self._rules_after_tools)
        for rule in reversed(RULES_BEFORE_TOOLS):
            self._enable_if_needed(rule, self._rules_before_tools)
        if self._needs_result_names():
            self._rules_before_tools.insert(0, Rule(rewrites.name_results))
        if self._needs_call_ids():
            self._rules_before_tools.insert(0, Rule(rewrites.link_results))

    def adapt_history(
        self, messages: list[MessageDict], tools: list[ToolDict], add_generation_prompt: bool
    ) -> tuple[list[MessageDict], list[ToolDict]]:
        for rule in self._rules_before_tools:
            messages = rule.rewrite(messages)
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            messages, tools = self._adapt_tools(messages, tools)
        for rule in self._rules_after_tools:
            if add_generation_prompt or rule is not END_WITH_USER:
                messages = rule.rewrite(messages)
        return messages, tools

    def _adapt_tools(
        self, messages: list[MessageDict], tools: list[ToolDict]
    ) -> tuple[list[MessageDict], list[ToolDict]]:
        support = self._tool_support
        if support.call_format is None:
            return inline_tools(messages, tools), []
        # A truncated call has a string for its arguments, which fails in a template that iterates over them.
        functions = (call["function"] for message in messages for call in message.get("tool_calls", ()))
        all_parsed = all(isinstance(function["arguments"], dict) for function in functions)
        if support.needs_short_ids:
            messages = shorten_call_ids(messages)
        elif not (support.renders_calls if all_parsed else support.renders_truncated_calls):
            messages = inline_tools(messages, [])
        return adapt_tool_history(messages, tools, support)

    def _enable_if_needed(self, rule: Rule, enabled_rules: list[Rule]) -> None:
        failed_probes = [probe for probe in map(build_probe, rule.probes) if not self._renders_all_text(probe)]
        enabled_rules.insert(0, rule)
        if not any(map(self._renders_all_text, failed_probes)):
            enabled_rules.remove(rule)

    def _renders_all_text(self, probe: list[MessageDict]) -> bool:
        text = self._render_probe(probe)
        return all(word in text for word in PROBE_WORD_PATTERN.findall(str([probe, self._probe_tools])))

    def _render_probe(self, probe: list[MessageDict]) -> str:
        return self._render(*self.adapt_history(probe, self._probe_tools, add_generation_prompt=True))

    def _needs_result_names(self) -> bool:
        """Return whether the template rejects a result with no name, or renders an empty string as its name."""
        probe, name = build_probe("user call result"), PROBE_TOOL_NAMES[0]
        named, unnamed = self._render_probe(probe), self._render_probe([_omit_key(each, "name") for each in probe])
        return named != unnamed and unnamed.replace(name, "") in ("", named.replace(name, ""))

    def _needs_call_ids(self) -> bool:
        """Return whether the format needs call ids, or the template uses them to find the call of a result."""
        call_format = TOOL_CALL_FORMATS[self._tool_support.call_format or "hermes"]
        if call_format.needs_short_ids or call_format.history_id or call_format.is_single_call:
            return True
        probe = [_omit_key(message, "name") for message in build_probe("user calls result result")]
        question, calls, *results = probe
        calls = {**calls, "tool_calls": [_omit_key(call, "id") for call in calls["tool_calls"]]}
        with_ids = self._render_probe(probe)
        without_ids = self._render_probe([question, calls, *(_omit_key(each, "tool_call_id") for each in results)])
        return with_ids != without_ids and not (without_ids and results[0]["tool_call_id"] in with_ids)


def build_probe(description: str) -> list[MessageDict]:
    """Build a normalized history with one message for each word of `description`, and a unique word in each text.

    A word is a role, or "call", "calls" (two in one message), "result" (of the first unanswered call) or "orphan" (a
    result of no call). The prefixes "content_", "reasoning_" and "empty_" modify the message.
    """
    messages: list[MessageDict] = []
    unanswered: list[MessageDict] = []
    for index, word in enumerate(description.split()):
        *modifiers, kind = word.split("_")
        message: MessageDict = {"role": kind, "content": "" if "empty" in modifiers else f"PROBE{index}C"}
        if kind in ("call", "calls"):
            unanswered = [
                {
                    "id": f"probe{index:03}{letter}",
                    "type": "function",
                    "function": {"name": name, "arguments": {"text": f"PROBE{index}{letter}"}},
                }
                for letter, name in zip("AB" if kind == "calls" else "A", PROBE_TOOL_NAMES, strict=False)
            ]
            content = message["content"] if "content" in modifiers else ""
            message = {"role": "assistant", "content": content, "tool_calls": unanswered.copy()}
        elif kind == "result":
            call = unanswered.pop(0)
            message |= {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
        elif kind == "orphan":
            message |= {"role": "tool", "tool_call_id": "unmatched"}
        if "reasoning" in modifiers:
            message |= dict.fromkeys(["reasoning_content", "thinking"], f"PROBE{index}R")
        messages.append(message)
    return messages


def _omit_key(fields: MessageDict, omitted_key: str) -> MessageDict:
    return {key: value for key, value in fields.items() if key != omitted_key}
