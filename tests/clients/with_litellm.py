from functools import partial

import litellm
from common import BASE_URL, QUESTION, RESULT, SHORT, TOO_LONG, WEATHER_QUESTION, Capital, Weather, raising

litellm.telemetry = False
ask = partial(litellm.completion, model="openai/m", api_base=BASE_URL, api_key="unused", **SHORT)

text = ask(messages=QUESTION).choices[0].message.content
assert "Paris" in text, text
assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(messages=QUESTION, stream=True)) == text

capital = Capital.model_validate_json(ask(messages=QUESTION, response_format=Capital).choices[0].message.content)

function = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
forced = {"tools": [function], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
[choice] = ask(messages=WEATHER_QUESTION, **forced).choices
[call] = choice.message.tool_calls
assert choice.finish_reason == "tool_calls" and Weather.model_validate_json(call.function.arguments)
rebuilt = litellm.stream_chunk_builder(list(ask(messages=WEATHER_QUESTION, stream=True, **forced)))
assert rebuilt.choices[0].message.tool_calls[0].function.arguments == call.function.arguments
messages = [*WEATHER_QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
answer = ask(messages=messages).choices[0].message.content
assert answer

with raising(litellm.ContextWindowExceededError):
    ask(messages=TOO_LONG)
print(text, repr(capital), call.function.arguments, answer, sep="\n")
