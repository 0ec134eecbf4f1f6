"""Texts and conversations that the tests share with make_reference.py."""

TEXTS = [
    "The cat sat on the",
    "  two spaces,\ttabs\n\n\nand lines \r\n",
    "Héllo wörld, naïve café: 12345.678 isn't 1e-9!",
    "🦙🦙 👩‍👩‍👧 龘靐齉 こんにちは 안녕 مرحبا",
    "if (a[i] < b) { return '</b>'; }",
    "",
]
TOKENIZERS = {
    "byte-level": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "wordpiece": "sentence-transformers/all-MiniLM-L6-v2",
    "sentencepiece": "google-t5/t5-small",
}


def make_user_turn(content):
    return {"role": "user", "content": content}


def make_assistant_turn(content):
    return {"role": "assistant", "content": content}


def make_system_turn(content):
    return {"role": "system", "content": content}


def make_tool(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


WEATHER = make_tool(
    "weather", "Today's <weather> in Århus", city={"type": "string", "description": "Which", "maxLength": 9}
)
CLOCK = make_tool("clock", "The time", zone={"type": "integer", "description": "Hours", "minimum": -12, "maximum": 12})
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": {"city": "Århus"}}}
TOOL_TURNS = [
    make_user_turn("Is it raining?"),
    {**make_assistant_turn(""), "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Drizzle"},
]
# Each is the arguments of transformers' apply_chat_template.
CONVERSATIONS = {
    "turns": {
        "messages": [
            make_user_turn("Hi"),
            make_assistant_turn("<think>\nHm.\n</think>\n\nHello "),
            make_user_turn("Is a[0] < 2?"),
        ]
    },
    "reasoning": {
        "messages": [make_user_turn("Hi"), {**make_assistant_turn("Hello"), "reasoning": "Hm."}, make_user_turn("Bye")]
    },
    "system": {"messages": [make_system_turn("Be brief."), make_user_turn("Hi")]},
    "no thinking": {"messages": [make_user_turn("Hi")], "enable_thinking": False},
    "thinking": {"messages": [make_user_turn("Hi")], "enable_thinking": True},
    "continued": {
        "messages": [make_user_turn("Count"), make_assistant_turn("One, two, ")],
        "continue_final_message": True,
    },
    "tools": {"messages": TOOL_TURNS, "tools": [WEATHER, CLOCK]},
}
FIXED_DATE = "{% macro strftime_now(form) %}2001-02-03{% endmacro %}"  # prepended to a template
