"""The sandboxed Jinja environment for chat templates, with the filters and globals that transformers provides."""

import contextlib
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from ..errors import InvalidRequestError
from .special_tokens import ESCAPE_SENTINEL

DICT_ATTRIBUTES = frozenset(dir(dict))
STRING_METHODS = frozenset(["startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"])
LOOP_COUNTERS = frozenset(["first", "last", "index", "index0"])


def compile_template(source: str) -> jinja2.Template:
    try:
        template = _SANDBOX.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        message = f"The chat template has an error on line {error.lineno}: {error.message}"
        raise InvalidRequestError(message, "chat_template") from None
    template.globals = dict(template.globals)  # every render copies the globals, which is slow for a ChainMap
    return template


class _GenerationTag(jinja2.ext.Extension):
    """Accepts transformers' {% generation %} block, which marks assistant text for training and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line_number)


class _NamespaceList(list[Any]):
    """A copy of a list that a template passed to `namespace()`. Kimi K2's templates append to one and pop from it."""


class _SafeNamespace(jinja2.utils.Namespace):
    """A namespace() that cannot define hooks such as __html__, which libraries would call outside the sandbox."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        copies = {name: _NamespaceList(value) for name, value in values.items() if type(value) is list}
        super().__init__(*args, **values | copies)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else super().__getattribute__(name)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skip the sandbox's checks, which dominate render time, for the common attributes that are always safe."""
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is str and attribute in STRING_METHODS:
            return getattr(obj, attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in LOOP_COUNTERS:
            return getattr(obj, attribute)
        if type(obj) is _SafeNamespace and not attribute.startswith("_"):
            with contextlib.suppress(AttributeError):
                return getattr(obj, attribute)
        if type(obj) is _NamespaceList and attribute in ("append", "pop"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _dump_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """The tojson filter of transformers. Jinja's built-in filter sorts keys and escapes HTML."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
    return text.replace(json.dumps(ESCAPE_SENTINEL)[1:-1], ESCAPE_SENTINEL) if ensure_ascii else text


def _raise_exception(message: object) -> NoReturn:
    raise InvalidRequestError(f"The chat template rejects this conversation: {str(message)[:1000]}", "messages")


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
_SANDBOX.filters["tojson"] = _dump_json
_SANDBOX.globals |= {
    "namespace": _SafeNamespace,
    "raise_exception": _raise_exception,
    "strftime_now": lambda date_format: datetime.now().strftime(date_format),
}
