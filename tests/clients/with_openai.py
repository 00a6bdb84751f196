import openai
from common import BASE_URL, QUESTION, RESULT, SHORT, TOO_LONG, WEATHER_QUESTION, Capital, Weather, raising

chat = openai.OpenAI(base_url=BASE_URL, api_key="unused").chat.completions
ask = {"model": "m", **SHORT}

text = chat.create(messages=QUESTION, **ask).choices[0].message.content
assert "Paris" in text, text
with chat.stream(messages=QUESTION, **ask) as stream:
    assert "".join(event.delta for event in stream if event.type == "content.delta") == text

capital = chat.parse(messages=QUESTION, response_format=Capital, **ask).choices[0].message.parsed
assert isinstance(capital, Capital)
with chat.stream(messages=QUESTION, response_format=Capital, **ask) as stream:
    assert stream.get_final_completion().choices[0].message.parsed == capital

tools = [openai.pydantic_function_tool(Weather)]
[choice] = chat.parse(messages=WEATHER_QUESTION, tools=tools, tool_choice="required", **ask).choices
[call] = choice.message.tool_calls
assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Weather)
with chat.stream(messages=WEATHER_QUESTION, tools=tools, tool_choice="required", **ask) as stream:
    done = [event.parsed_arguments for event in stream if event.type == "tool_calls.function.arguments.done"]
assert done == [call.function.parsed_arguments]
messages = [*WEATHER_QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
answer = chat.create(messages=messages, tools=tools, tool_choice="none", **ask).choices[0].message.content
assert answer

with raising(openai.BadRequestError):
    chat.create(messages=TOO_LONG, **ask)
print(text, repr(capital), call.function.arguments, answer, sep="\n")
