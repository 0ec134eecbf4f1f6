"""The request fields that OpenAI's chat completions and text completions share."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...errors import build_conflict_error, build_field_error
from ...serving.params import UNLIMITED_TOKENS, Constraint
from ..constraints import Schema, parse_schema
from ..fields import MaxTokens, matches_model_name
from ..generation_fields import GenerationFields

# Hosted models, whose token ids clients compute with tiktoken. The open gpt-oss and gpt-2 do not match.
OPENAI_MODEL_NAME = re.compile(r"(openai/)?((chat)?gpt-[3-9]|o[1-9](-|$)|(text-|code-)?(davinci|curie|babbage|ada)\b)")


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # llama-server's
    value: Schema | None = None  # TGI's

    def read_schema(self) -> dict[str, Any] | None:
        """Return the schema that the output must fit, or None for free text."""
        fields = {
            "json_schema": self.json_schema.schema if self.json_schema else None,
            "schema": self.schema,
            "value": self.value,
        }
        schemas = {f"response_format.{name}": schema for name, schema in fields.items() if schema is not None}
        if not schemas:
            if self.type == "json_schema":
                problem = "is required when the type is json_schema"
                raise build_field_error("response_format.json_schema", problem, "missing_field")
            return {"type": "object"} if self.type == "json_object" else None
        (param, schema), *others = schemas.items()
        if self.type == "text":
            raise build_conflict_error(param, "response_format.type")
        for other_param, other_schema in others:
            if other_schema != schema:
                raise build_conflict_error(param, other_param)
        return parse_schema(schema, param) or ({"type": "object"} if self.type == "json_object" else {})


class OpenAIFields(GenerationFields, kw_only=True):
    model: Annotated[str, Meta(description="Any name is accepted")] | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    max_completion_tokens: MaxTokens | None = None

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream and self.stream_options and self.stream_options.include_usage)

    def get_max_tokens(self) -> int | None:
        limits = (self.max_tokens, self.max_completion_tokens)
        finite_limits = [limit for limit in limits if limit is not None and limit != UNLIMITED_TOKENS]
        return self.merge_n_predict(min(finite_limits, default=self.max_tokens))

    def iter_constraints(self) -> Iterator[Constraint]:
        if self.response_format and (schema := self.response_format.read_schema()) is not None:
            named_schema = self.response_format.json_schema
            yield Constraint("response_format", "json", schema, not named_schema or named_schema.strict is not False)
        yield from super().iter_constraints()

    def reject_foreign_token_ids(self, served_name: str, has_prompt_ids: bool = False) -> None:
        """Reject token ids that were sent for one of OpenAI's models, since they mean other text in this vocabulary.

        Any other name passes: evaluation tools send the served tokenizer's ids under a name of the user's choice.
        """
        if not self.model or not OPENAI_MODEL_NAME.match(self.model) or matches_model_name(self.model, served_name):
            return
        if has_prompt_ids or self.logit_bias:
            problem = (
                f"has token ids for {self.model[:60]}, whose vocabulary is not that of {served_name}. "
                f"Use ids from /tokenize, and set `model` to {served_name}"
            )
            raise build_field_error("prompt" if has_prompt_ids else "logit_bias", problem)
