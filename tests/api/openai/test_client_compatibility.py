"""The openai package's types, errors, async client and model list."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from tests.servers import MODEL

QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHAT_BODY = {"model": "any", "messages": [QUESTION], "temperature": 0, "stop": "Paris is"}
COMPLETION_BODY = {"model": "any", "prompt": "Once upon a time", "temperature": 0}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client marks /v1/completions as deprecated


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    metric: bool


TOOL = openai.pydantic_function_tool(Weather, name="weather")


def test_responses_validate_against_the_client_types(server):
    types = openai.types
    body = CHAT_BODY | {"max_tokens": 3, "logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
    types.chat.ChatCompletion.model_validate(server.post("/v1/chat/completions", body).json())
    events = server.stream("/v1/chat/completions", body)
    assert [types.chat.ChatCompletionChunk.model_validate(event) for event in events]
    types.Completion.model_validate(
        server.post("/v1/completions", COMPLETION_BODY | {"max_tokens": 2, "logprobs": 1}).json()
    )


def test_the_async_client_works_on_every_route(server):
    async def send_requests():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            async with client.chat.completions.stream(**CHAT_BODY) as stream:
                streamed = await stream.get_final_completion()
            others = (
                client.chat.completions.create(**CHAT_BODY),
                client.completions.create(**COMPLETION_BODY),
                client.models.list(),
            )
            return streamed, *[await other for other in others]

    streamed, chat, completion, models = asyncio.run(send_requests())
    assert streamed.choices[0].message.content == chat.choices[0].message.content
    assert completion.usage.completion_tokens == 16 and models.data[0].id == MODEL


def test_the_async_client_parses_structured_output_and_streamed_tool_calls(server):
    async def send_requests():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            parsed = await client.chat.completions.parse(**CHAT_BODY, response_format=Weather)
            async with client.chat.completions.stream(**CHAT_BODY, tools=[TOOL], tool_choice="required") as stream:
                return parsed, await stream.get_final_completion()

    parsed, called = (response.choices[0].message for response in asyncio.run(send_requests()))
    assert isinstance(parsed.parsed, Weather) and isinstance(called.tool_calls[0].function.parsed_arguments, Weather)


def test_the_client_lists_and_retrieves_models(client):
    assert [model.id for model in client.models.list()] == [MODEL] == [client.models.retrieve(MODEL).id]


def test_an_error_raises_the_client_exception_type(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(**CHAT_BODY, top_p=2)
    assert (raised.value.param, raised.value.code) == ("top_p", "invalid_value")
