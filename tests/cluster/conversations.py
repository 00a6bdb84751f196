"""One conversation through the official SDK of each dialect, kept as an application would keep it."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from launcher.frontend.vocabulary import Vocabulary
from tests.cluster.harness import TINY
from tests.cluster.scripted import END

CONVERSING_RUNNER = "tests.cluster.scripted:ConversingRunner"
VOCABULARY = Vocabulary((TINY / "tokenizer.json").read_text(encoding="utf-8"))


@contextmanager
def answering(server, *answers):
    """Have `ConversingRunner` give these answers in turn, under `TAGGED_TEMPLATE`."""

    def ids(text):
        return VOCABULARY.encode(text, add_special_tokens=False).ids

    turns = {"opening": ids("<|start|>assistant"), "answers": [[*ids(f"\n{each}"), END] for each in answers]}
    server.set("turns", turns)
    try:
        yield
    finally:
        server.set("turns", None)


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list  # of names and arguments
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    call_ids: list = field(default_factory=list, compare=False)


class Conversation:
    """`functions` are in the form of chat completions. `extra` goes into each body."""

    def __init__(self, url, *, stream=False, system=None, functions=(), key="unused", max_tokens=200, **extra):
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
        self.stream, self.system, self.functions, self.max_tokens = stream, system, functions, max_tokens
        self.fields, self.history = {"model": "m", "extra_body": extra}, []

    def say(self, text):
        self.history.append({"role": "user", "content": text})
        return self.ask()


class Chat(Conversation):
    def give(self, turn, *results):
        for call_id, result in zip(turn.call_ids, results, strict=True):
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})
        return self.ask()

    def ask(self):
        messages = [{"role": "system", "content": self.system}] * bool(self.system) + self.history
        tools = [{"type": "function", "function": each} for each in self.functions]
        fields = self.fields | {"messages": messages, "tools": tools, "max_tokens": self.max_tokens}
        create = self.openai.chat.completions.create
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in create(**fields, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = create(**fields)
        message, usage, calls = reply.choices[0].message, reply.usage, reply.choices[0].message.tool_calls or []
        assert getattr(message, "reasoning", "") == getattr(message, "reasoning_content", "")
        self.history.append(message)
        return Turn(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
        )


class Responses(Conversation):
    def give(self, turn, *results):
        for call_id, result in zip(turn.call_ids, results, strict=True):
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})
        return self.ask()

    def ask(self):
        tools = [{"type": "function", **each} for each in self.functions]
        fields = {"instructions": self.system, "input": self.history, "max_output_tokens": self.max_tokens}
        if self.stream:
            with self.openai.responses.stream(**self.fields, **fields, tools=tools) as stream:
                events = list(stream)
            reply = events[-1].response
            assert reply.output_text == "".join(each.delta for each in events if "output_text.delta" in each.type)
        else:
            reply = self.openai.responses.create(**self.fields, **fields, tools=tools)
        self.history += reply.output
        calls = [item for item in reply.output if item.type == "function_call"]
        return Turn(
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
        )


class Messages(Conversation):
    def give(self, turn, *results):
        pairs = zip(turn.call_ids, results, strict=True)
        return self.say([{"type": "tool_result", "tool_use_id": call_id, "content": text} for call_id, text in pairs])

    def ask(self):
        names = {"parameters": "input_schema"}
        tools = [{names.get(key, key): value for key, value in each.items()} for each in self.functions]
        fields = self.fields | {"messages": self.history, "system": self.system or anthropic.omit, "tools": tools}
        if self.stream:
            with self.anthropic.messages.stream(**fields, max_tokens=self.max_tokens) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.anthropic.messages.create(**fields, max_tokens=self.max_tokens)
        prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        assert self.anthropic.messages.count_tokens(**fields).input_tokens == prompt_tokens
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        assert bool(calls) == (reply.stop_reason == "tool_use")
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            prompt_tokens,
            reply.usage.output_tokens,
            reply.usage.cache_read_input_tokens,
            [call.id for call in calls],
        )


DIALECTS = [Chat, Responses, Messages]
