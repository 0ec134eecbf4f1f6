"""OpenAI's custom tools, whose input is free text. The model sees each as a function with one string parameter."""

from typing import Any

from .output_blocks import OutputBlock

INPUT_PARAMETER = "input"


def convert_custom_tool(name: str, description: str | None, grammar: str | None = None) -> dict[str, Any]:
    """Return the function that represents a custom tool.

    `grammar` is shown to the model but not enforced, because the input is escaped inside the call's arguments.
    """
    input_description = f"Text that matches this grammar:\n{grammar}" if grammar else "The input, as plain text"
    parameters = {
        "type": "object",
        "properties": {INPUT_PARAMETER: {"type": "string", "description": input_description}},
        "required": [INPUT_PARAMETER],
    }
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def convert_custom_call(name: str, tool_input: str) -> dict[str, Any]:
    """Return the `function` of a call in the history."""
    return {"name": name, "arguments": {INPUT_PARAMETER: tool_input}}


def extract_custom_input(call: OutputBlock) -> str:
    """Return a generated call's input or, if the model did not write one string, its arguments as they are."""
    values = list((call.parse_arguments() or {}).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else call.text
