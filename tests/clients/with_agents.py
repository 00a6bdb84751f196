"""Prints what OpenAI's Agents SDK made of a turn with a tool, in each of its two APIs, streamed and not."""

import asyncio
import json

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI

asked = []


@function_tool
def weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return "17 degrees"


async def main():
    for model in ("m", OpenAIChatCompletionsModel("m", AsyncOpenAI())):
        agent = Agent("Forecaster", instructions="Be brief.", tools=[weather], model=model)
        streamed = Runner.run_streamed(agent, "Weather in Paris?")
        async for _ in streamed.stream_events():
            pass
        for result in (streamed, await Runner.run(agent, "Weather in Paris?")):
            first, second = (each.usage for each in result.raw_responses)
            uncached = first.total_tokens - second.input_tokens_details.cached_tokens
            print(json.dumps({"city": asked.pop(), "answer": result.final_output, "uncached": uncached}))


asyncio.run(main())
