from common import BASE_URL, QUESTION, RESULT, SHORT, TOO_LONG, WEATHER_QUESTION, Capital, Weather, raising
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI

model = ChatOpenAI(base_url=BASE_URL, api_key="unused", model="m", **SHORT)

text = model.invoke(QUESTION).content
assert "Paris" in text, text
assert "".join(chunk.content for chunk in model.stream(QUESTION)) == text

for method in ("json_schema", "function_calling"):
    capital = model.with_structured_output(Capital, method=method).invoke(QUESTION)
    assert isinstance(capital, Capital), method

forced = model.bind_tools([Weather], tool_choice="Weather")
message = forced.invoke(WEATHER_QUESTION)
[call] = message.tool_calls
first, *others = forced.stream(WEATHER_QUESTION)
assert Weather(**sum(others, first).tool_calls[0]["args"]) == Weather(**call["args"])
answer = model.invoke([*WEATHER_QUESTION, message, ToolMessage(RESULT, tool_call_id=call["id"])]).content
assert answer

with raising(ContextOverflowError):
    model.invoke(TOO_LONG)
print(text, repr(capital), call, answer, sep="\n")
