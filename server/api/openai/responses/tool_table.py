"""The tools of one request. The model sees each as a function, with its namespace as a prefix of its name."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from msgspec import Struct

from ....errors import build_field_error, build_unsupported_error
from ...chat_fields import CLIENT_TOOL_TYPES, Function, ToolName, to_plain_data
from ...custom_tools import convert_custom_tool
from .item_fields import JsonObject, read_object

MAX_EXPANDED_NAMES = 1 << 20  # in one request; repeated references to many tools would take quadratic time


class GrammarFormat(Struct):
    definition: str | None = None


class FreeformTool(Struct):
    name: ToolName
    description: str | None = None
    format: GrammarFormat | None = None


class NamespaceTool(Struct):
    name: ToolName
    tools: list[JsonObject]
    description: str | None = None


class ToolReference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedToolChoice(Struct):
    tools: list[ToolReference]
    mode: Literal["auto", "required"] = "auto"


class ToolUpdateEntry(Struct):
    definition: JsonObject | None = None
    reference: ToolReference | None = None


class ToolUpdate(Struct):
    replace: list[ToolUpdateEntry] | None = None
    add: list[ToolUpdateEntry] | None = None
    remove: list[ToolReference] | None = None


class FlatTool(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool = False


class ToolTable:
    def __init__(self) -> None:
        self._flat_names: dict[tuple[str | None, str], str] = {}  # by namespace and name
        self._expanded_name_count = 0
        self._names_by_namespace: dict[str | None, list[str]] = {}
        # By flat name:
        self._tools: dict[str, FlatTool] = {}
        self._functions: dict[str, JsonObject] = {}
        self._disabled_names: set[str] = set()

    def add_tools(self, tools: list[JsonObject], param: str) -> None:
        for index, fields in enumerate(tools):
            self._add_tool(fields, f"{param}[{index}]")

    def apply_update(self, update: ToolUpdate, param: str) -> None:
        if update.replace is not None:
            self._disabled_names = set(self._count_names(self._tools))
        for reference in update.remove or ():
            self._disabled_names.update(self._resolve_reference(reference))
        for entry in [*(update.replace or ()), *(update.add or ())]:
            if entry.definition:
                self._add_tool(entry.definition, param)
            elif entry.reference:
                self._disabled_names.difference_update(self._resolve_reference(entry.reference))

    def list_functions(self) -> list[JsonObject]:
        return [function for name, function in self._functions.items() if name not in self._disabled_names]

    def get_flat_name(self, namespace: str | None, name: str) -> str:
        """A history may call a tool that the request no longer has."""
        default_name = f"{namespace.rstrip('_')}__{name}" if namespace else name
        return self._flat_names.get((namespace or None, name), default_name)

    def get_tool(self, flat_name: str) -> FlatTool:
        return self._tools.get(flat_name) or FlatTool(None, flat_name)

    def convert_tool_choice(self, choice: str | JsonObject) -> str | JsonObject:
        if isinstance(choice, str):
            return choice
        reference = read_object(choice, ToolReference, "tool_choice")
        if reference.type == "allowed_tools":
            allowed = read_object(choice, AllowedToolChoice, "tool_choice")
            names = list(dict.fromkeys(name for each in allowed.tools for name in self._resolve_reference(each)))
            return {"mode": allowed.mode, "names": names} if names or allowed.mode == "required" else "none"
        if reference.type not in CLIENT_TOOL_TYPES:
            raise build_unsupported_error("tool_choice.type", "choose a function or a custom tool")
        if not reference.name:
            raise build_field_error("tool_choice.name", "is required", "missing_field")
        # The API's tool choice has no namespace, so it names a member of one by its own name.
        is_member = not reference.namespace and (None, reference.name) not in self._flat_names
        if is_member and (names := [name for name, tool in self._tools.items() if tool.name == reference.name]):
            return {"mode": "required", "names": names}
        return {"function": {"name": self.get_flat_name(reference.namespace, reference.name)}}

    def _resolve_reference(self, reference: ToolReference) -> list[str]:
        if not reference.name:
            return []
        if reference.type == "namespace":
            return self._count_names(self._names_by_namespace.get(reference.name, []))
        is_client_tool = reference.type in CLIENT_TOOL_TYPES
        return [self.get_flat_name(reference.namespace, reference.name)] if is_client_tool else []

    def _count_names(self, names: Collection[str]) -> list[str]:
        self._expanded_name_count += len(names)
        if self._expanded_name_count > MAX_EXPANDED_NAMES:
            raise build_field_error("tools", f"are referred to more than {MAX_EXPANDED_NAMES} times")
        return list(names)

    def _add_tool(self, fields: JsonObject, param: str) -> None:
        """A tool of another type is hosted or built in. The model has no schema for it, so it has no effect."""
        if fields.get("type") != "namespace":
            self._add_function(fields, param, None)
            return
        namespace = read_object(fields, NamespaceTool, param)
        description = namespace.description
        for index, member in enumerate(namespace.tools):
            function = self._add_function(member, f"{param}.tools[{index}]", namespace.name)
            if function and description:  # once, because it may be long
                note = f"About the {namespace.name} tools: {description}"
                function["description"] = f"{function.get('description', '')}\n\n{note}".lstrip()
                description = None

    def _add_function(self, fields: JsonObject, param: str, namespace: str | None) -> JsonObject | None:
        tool_type = read_object(fields, ToolReference, param).type
        if tool_type == "function":
            definition = {"type": "function", "function": to_plain_data(read_object(fields, Function, param))}
        elif tool_type == "custom":
            custom = read_object(fields, FreeformTool, param)
            grammar = custom.format.definition if custom.format else None
            definition = convert_custom_tool(custom.name, custom.description, grammar)
        else:
            return None
        function: JsonObject = definition["function"]
        name = function["name"]
        flat_name = function["name"] = self.get_flat_name(namespace, name)
        if flat_name not in self._tools:
            self._flat_names[namespace, name] = flat_name
            self._names_by_namespace.setdefault(namespace, []).append(flat_name)
        elif (namespace, name) not in self._flat_names:
            raise build_field_error(f"{param}.name", f"gives {flat_name} with its namespace, as another tool's does")
        self._tools[flat_name], self._functions[flat_name] = (
            FlatTool(namespace, name, tool_type == "custom"),
            definition,
        )
        self._disabled_names.discard(flat_name)
        return function
