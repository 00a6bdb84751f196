"""Real models call tools of their own accord, and use the results."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.cluster.harness import Server

pytestmark = pytest.mark.heavy

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
BLOCK_SIZE = 16
TURNS = [
    ("What is the weather in Paris?", "get_weather", {"city": "Paris"}, '{"temperature": 17, "sky": "sunny"}', "17"),
    ("How much is AAPL stock?", "get_stock_price", {"symbol": "AAPL"}, '{"dollars": 231}', "231"),
]


@pytest.fixture(scope="module", params=MODELS)
def client(request):
    with Server(request.param, max_model_len=2048, block_size=BLOCK_SIZE, spares=False) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


def tool(name, description, argument, strict):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


@pytest.mark.parametrize("strict", [False, True], ids=["free", "strict"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_call_its_result_and_an_answer_twice_over(client, stream, strict):
    tools = [
        tool("get_weather", "Get the current weather in a city.", "city", strict),
        tool("get_stock_price", "Get the price of a stock.", "symbol", strict),
    ]
    messages, history = [], []

    def ask():
        """Also checks that the prompt starts with the last one and its reply, and that the cache had them."""
        fields = {"model": "m", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 60}
        fields["extra_body"] = {"return_token_ids": True}
        if stream:
            state = ChatCompletionStreamState()
            chunks = list(client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}))
            prompt = chunks[0].prompt_token_ids
            tokens = [token for chunk in chunks for each in chunk.choices for token in getattr(each, "token_ids", [])]
            for chunk in chunks:
                state.handle_chunk(chunk)
            reply = state.get_final_completion()
            if strict and reply.choices[0].message.tool_calls:
                assert sum(bool(each.delta.tool_calls) for chunk in chunks for each in chunk.choices) > 3
        else:
            reply = client.chat.completions.create(**fields)
            prompt, tokens = reply.prompt_token_ids, reply.choices[0].token_ids
        assert prompt[: len(history)] == history
        assert reply.usage.prompt_tokens_details.cached_tokens >= len(history) - BLOCK_SIZE
        history[:] = prompt + tokens
        messages.append(reply.choices[0].message)
        return reply.choices[0]

    for question, name, arguments, result, fact in TURNS:
        messages.append({"role": "user", "content": question})
        calling = ask()
        [call] = calling.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)
        assert (calling.finish_reason, calling.message.content or None) == ("tool_calls", None)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        answer = ask()
        assert answer.finish_reason == "stop" and fact in answer.message.content
