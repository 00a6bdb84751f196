"""Real models call tools of their own accord, and use the results."""

import json
from itertools import product

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.cluster.conversations import DIALECTS
from tests.cluster.harness import DEADLINE_S, Server, in_background, wait_for

pytestmark = pytest.mark.heavy

MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
BLOCK_SIZE = 16
TURNS = [
    ("What is the weather in Paris?", "get_weather", {"city": "Paris"}, '{"temperature": 17, "sky": "sunny"}', "17"),
    ("How much is AAPL stock?", "get_stock_price", {"symbol": "AAPL"}, '{"dollars": 231}', "231"),
]


@pytest.fixture(scope="module", params=MODELS)
def server(request):
    with Server(request.param, max_model_len=2048, block_size=BLOCK_SIZE, spares=False) as each:
        yield each


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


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


def test_the_loop_is_the_same_through_each_dialects_sdk(server):
    functions = [tool("get_weather", "Get the current weather in a city.", "city", strict=False)["function"]]
    question, name, arguments, result, fact = TURNS[0]
    loops = []
    for dialect, stream in product(DIALECTS, (False, True)):
        talk = dialect(server.url, stream=stream, functions=functions, max_tokens=60, temperature=0)
        calling = talk.say(question)
        loops.append([calling, answer := talk.give(calling, result)])
        print(dialect.__name__, *loops[-1], sep="\n")
        assert calling.calls == [(name, arguments)] and fact in answer.text
        assert answer.cached_tokens >= calling.prompt_tokens + calling.generated_tokens - BLOCK_SIZE
    assert all(loop == loops[0] for loop in loops)


def test_a_seed_gives_the_same_answer_through_each_dialects_sdk_across_a_kill(server):
    def ask(dialect, stream):
        return dialect(server.url, stream=stream, max_tokens=60, temperature=1, seed=7, ignore_eos=True).say("A story!")

    twin, before = ask(DIALECTS[0], False), server.total("generated_tokens")
    futures = [in_background(ask, *each) for each in product(DIALECTS, (False, True))]
    wait_for(lambda: server.total("generated_tokens") > before + 30, "the answers to be under way")
    server.kill(server.status()["workers"][0]["name"])
    assert [future.result(DEADLINE_S) for future in futures] == [twin] * len(futures)
    assert server.status()["requests"]["resumed"] > 0
