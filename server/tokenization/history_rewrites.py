"""Rewrites of a normalized history that keep all of its text. history_adapter.py selects those that a template needs.

Wherever the template allows, a rewrite leaves earlier turns as they were, so that the cached prefix stays valid.
"""

from itertools import count, takewhile

from .chat_history import LABEL_ERROR_KEY, REASONING_KEYS, MessageDict, build_assistant_message

FILLER_TEXT = "..."  # the content of a message that exists only because the template requires one


def link_results(messages: list[MessageDict]) -> list[MessageDict]:
    """Give each call an id, and each result whose id matches no call that of a call which has no result.

    Such a result answers the first of those calls that has its `name`, or else the first.
    """
    linked, call_indices = [], count()
    call_ids: list[str] = []
    unanswered: list[MessageDict] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{**call, "id": call.get("id") or f"call{next(call_indices):05}"} for call in message["tool_calls"]]
            following = map(messages.__getitem__, range(index + 1, len(messages)))
            results = takewhile(lambda each: each["role"] in ("tool", "system"), following)
            result_ids = [result.get("tool_call_id") for result in results]
            message, call_ids = {**message, "tool_calls": calls}, [call["id"] for call in calls]
            unanswered = [call for call in calls if call["id"] not in result_ids]
        elif message["role"] in ("user", "assistant"):
            unanswered = []
        elif message["role"] == "tool" and unanswered and message.get("tool_call_id") not in call_ids:
            call = next((call for call in unanswered if call["function"]["name"] == message.get("name")), unanswered[0])
            unanswered.remove(call)
            message = {**message, "tool_call_id": call["id"]}
        linked.append(message)
    return linked


def name_results(messages: list[MessageDict]) -> list[MessageDict]:
    """Give each result without a `name` that of the call that it answers."""
    named, names_by_id = [], dict[str, str]()
    for message, linked in zip(messages, link_results(messages), strict=True):
        names_by_id |= {str(call["id"]): call["function"]["name"] for call in linked.get("tool_calls", ())}
        if message["role"] == "tool":
            message = {"name": names_by_id.get(str(linked.get("tool_call_id")), "unknown"), **message}
        named.append(message)
    return named


def join_leading_system_messages(messages: list[MessageDict]) -> list[MessageDict]:
    system_count = _count_leading_system_messages(messages)
    return _merge_repeated_roles(messages[:system_count]) + messages[system_count:]


def fold_later_system_messages(messages: list[MessageDict]) -> list[MessageDict]:
    """Move each system message after the first turn into an adjacent user message or result, or make it a user message.

    A new user message is the last choice, because many templates drop all reasoning that precedes one.
    """
    system_count = _count_leading_system_messages(messages)
    folded, is_folding = messages[:system_count], False
    for message in messages[system_count:]:
        role = message["role"]
        if role == "system" and folded[-1]["role"] in ("user", "tool"):
            folded[-1] = {**folded[-1], "content": _join_texts(folded[-1]["content"], message["content"])}
            continue
        if is_folding and role in ("user", "tool"):
            message = {**message, "content": _join_texts(folded.pop()["content"], message["content"])}
        is_folding = role == "system"
        folded.append({**message, "role": "user"} if is_folding else message)
    return folded


def convert_orphan_results(messages: list[MessageDict]) -> list[MessageDict]:
    """Turn each result that answers no call of the preceding message into a user message, after the other results."""
    converted: list[MessageDict] = []
    orphans: list[MessageDict] = []
    unanswered_ids: list[str] = []
    for message, linked in zip(messages, link_results(messages), strict=True):
        if message["role"] != "tool":
            converted += [*orphans, message]
            orphans, unanswered_ids = [], [call["id"] for call in linked.get("tool_calls", ())]
        elif linked.get("tool_call_id") in unanswered_ids:
            unanswered_ids.remove(linked["tool_call_id"])
            converted.append(message)
        else:
            orphans.append({"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"})
    return converted + orphans


def move_call_content(messages: list[MessageDict]) -> list[MessageDict]:
    """Move the content of each message with calls into an assistant message before it."""
    moved = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            moved.append(build_assistant_message(message, message["content"]))
            message = {**message, "content": ""}
        moved.append(message)
    return moved


def move_answered_call_content(messages: list[MessageDict]) -> list[MessageDict]:
    """Apply move_call_content before the last answer. gpt-oss's template drops that content, as it does reasoning."""
    answer_indices = (i for i, each in enumerate(messages) if each["role"] == "assistant" and "tool_calls" not in each)
    end = max(answer_indices, default=0)
    return move_call_content(messages[:end]) + messages[end:]


def alternate_roles(messages: list[MessageDict]) -> list[MessageDict]:
    """Merge messages, or else insert fillers, so that user messages and answers alternate.

    As in Mistral's templates, a message with calls is no answer.
    """
    alternating, expected_role = [], "user"
    for message in _merge_repeated_roles(messages):
        role = message["role"]
        if role in ("user", "assistant"):
            if role != expected_role:
                alternating.append(_build_filler(expected_role))
            expected_role = "assistant" if role == "user" or "tool_calls" in message else "user"
        alternating.append(message)
    return alternating


def start_with_user(messages: list[MessageDict]) -> list[MessageDict]:
    """Insert a filler unless a user message follows the leading system messages."""
    index = _count_leading_system_messages(messages)
    if index < len(messages) and messages[index]["role"] == "user":
        return messages
    return [*messages[:index], _build_filler("user"), *messages[index:]]


def add_missing_user(messages: list[MessageDict]) -> list[MessageDict]:
    return messages if any(message["role"] == "user" for message in messages) else start_with_user(messages)


def end_with_user(messages: list[MessageDict]) -> list[MessageDict]:
    """Append a filler to a history that ends with an assistant message."""
    return [*messages, _build_filler("user")] if messages[-1]["role"] == "assistant" else messages


def fill_empty_content(messages: list[MessageDict], role: str) -> list[MessageDict]:
    return [
        _fill_content(message)
        if message["role"] == role and not message["content"] and "tool_calls" not in message
        else message
        for message in messages
    ]


def add_empty_reasoning(messages: list[MessageDict]) -> list[MessageDict]:
    return [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in messages]


def copy_reasoning(messages: list[MessageDict], key: str) -> list[MessageDict]:
    return [{**each, key: each["reasoning_content"]} if each.get("reasoning_content") else each for each in messages]


def move_system_to_first_user(messages: list[MessageDict]) -> list[MessageDict]:
    """Move a leading system message into the user message that follows it, or else make it a user message."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**first, "role": "user"}, *rest]


def move_system_to_last_user(messages: list[MessageDict]) -> list[MessageDict]:
    """Mistral Nemo's template renders the system message in the last message, and only if that is a user message."""
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or messages[-1]["role"] == "user" or not user_indices:
        return messages
    return messages[1 : user_indices[-1]] + move_system_to_first_user([messages[0], *messages[user_indices[-1] :]])


def _merge_repeated_roles(messages: list[MessageDict]) -> list[MessageDict]:
    """Merge consecutive messages of one role, except results and messages with calls."""
    merged: list[MessageDict] = []
    for message in messages:
        is_repeated = bool(merged) and message["role"] == merged[-1]["role"] != "tool"
        if is_repeated and "tool_calls" not in message and "tool_calls" not in merged[-1]:
            previous = merged.pop()
            texts = {
                key: _join_texts(previous[key], message[key])
                for key in ("content", *REASONING_KEYS)
                if isinstance(previous.get(key), str) and isinstance(message.get(key), str)
            }
            if (previous.get("weight") == 0) != (message.get("weight") == 0):
                texts[LABEL_ERROR_KEY] = "the chat template needs it merged with an adjacent one of a different weight"
            message = previous | message | texts
        merged.append(message)
    return merged


def _count_leading_system_messages(messages: list[MessageDict]) -> int:
    return next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _build_filler(role: str) -> MessageDict:
    return {"role": role, "content": FILLER_TEXT, "weight": 0}  # weight 0: it has no labels in a training sample


def _fill_content(message: MessageDict) -> MessageDict:
    filled = message | _build_filler(message["role"])
    if message.get("reasoning_content") and message.get("weight") != 0:
        filled[LABEL_ERROR_KEY] = "it has only reasoning, and the chat template requires content"
    return filled


def _join_texts(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second
