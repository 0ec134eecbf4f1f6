"""Agent frameworks that use the Responses API by default, with only their base URL changed."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest

from tests.api.canned_server import format_tool_call

QUESTION, RESULT, ANSWER = "What is the weather in Oslo?", "Snow, -3 degrees", "It is snowing."


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"{city}: {RESULT}"


async def run_openai_agents(is_streamed):
    agent = agents.Agent(name="forecaster", instructions="Be brief.", tools=[agents.function_tool(get_weather)])
    async with openai.AsyncOpenAI() as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
        if not is_streamed:
            return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def run_pydantic_ai(is_streamed):
    async with pydantic_ai.Agent("openai:local", instructions="Be brief.", tools=[get_weather]) as agent:
        if not is_streamed:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("run_agent", [run_openai_agents, run_pydantic_ai])
def test_a_tool_loop(canned, monkeypatch, run_agent, is_streamed):
    server, engine = canned
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    agents.set_tracing_disabled(True)
    previous_count = server.read_log().count("route=/v1/responses")
    engine.enqueue("<think>I need the tool.</think>" + format_tool_call("get_weather", {"city": "Oslo"}))
    engine.enqueue(ANSWER)
    assert asyncio.run(run_agent(is_streamed)) == ANSWER
    first_prompt, second_prompt = (engine.get_request(index)["prompt"] for index in (-2, -1))
    assert second_prompt.startswith(first_prompt) and f"Oslo: {RESULT}" in second_prompt
    server.wait_until(lambda: server.read_log().count("route=/v1/responses") == previous_count + 2)
