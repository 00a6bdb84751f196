"""Reading a model's tokenizer, chat template, end tokens and sampling defaults."""

import json
import shutil
import weakref
from datetime import date
from pathlib import Path

import pytest

from ipc.errors import Refused
from launcher.frontend.errors import ApiError
from launcher.frontend.prompt.template import ChatTemplate
from launcher.frontend.reply.text import stops_of
from tests.chats import TOOLS, chat_spec, completion_spec, prompt_of
from tests.served import served_model

DATA = Path(__file__).parents[1] / "data"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(DATA / "models/tiny-llama/tokenizer.json", tmp_path)
    return tmp_path


def load(folder, chat_template=None, **config):
    return served_model(folder, name="tiny", max_model_len=4096, config=config, chat_template=chat_template)


def write(path, **settings):
    path.write_text(json.dumps(settings), encoding="utf-8")


def rendered(folder, chat_template=None):
    return load(folder, chat_template).template.render(HELLO, {})


@pytest.mark.parametrize("name", ["tiny-llama", "tiny-qwen2", "tiny-qwen3", "tiny-ernie4_5"])
def test_prompts_become_the_references_token_ids(name):
    model = load(DATA / "models" / name)
    for case in json.loads((DATA / f"{name}.json").read_text(encoding="utf-8"))["cases"]:
        field, spec = ("prompt", completion_spec) if "prompt" in case else ("messages", chat_spec)
        assert spec(model, json.dumps({field: case[field]}).encode()).jobs[0].prompt == case["prompt_token_ids"]


def test_the_template_comes_from_the_flag_then_its_own_file_then_the_tokenizer_config(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    write(folder / "tokenizer_config.json", chat_template=named)
    assert rendered(folder) == "named"
    write(folder / "tokenizer_config.json", chat_template="config")
    assert rendered(folder) == "config"
    (folder / "chat_template.jinja").write_text("file")
    assert rendered(folder) == "file"
    (folder / "mine").write_text("flag")
    assert rendered(folder, str(folder / "mine")) == "flag"
    assert rendered(folder, "{{ messages[0].content }}" + "!" * 5000) == "hello" + "!" * 5000


def test_without_a_template_only_chats_are_refused(folder):
    model = load(folder)
    assert completion_spec(model, b'{"prompt": "hello"}').jobs
    with pytest.raises(ApiError, match="--chat-template") as refusal:
        chat_spec(model, json.dumps({"messages": HELLO}).encode())
    assert refusal.value.status == 400


def test_a_bom_and_crlf_change_nothing(tmp_path):
    source = DATA / "models/tiny-llama"
    for path in [*source.glob("*.json"), source / "chat_template.jinja"]:
        (tmp_path / path.name).write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    body = json.dumps({"messages": HELLO, "seed": 1}).encode()
    assert chat_spec(load(tmp_path), body) == chat_spec(load(source), body)


def test_special_tokens_reach_the_template_in_either_spelling(folder):
    write(folder / "special_tokens_map.json", bos_token={"content": "<|start|>"}, eos_token="old")
    write(folder / "tokenizer_config.json", eos_token="<|end|>", pad_token=None, add_bos_token=False)
    assert rendered(folder, "{{ bos_token }}{{ eos_token }}{{ pad_token }}") == "<|start|><|end|>"


def test_tools_choose_the_template_named_tool_use(folder):
    def prompts():
        model = load(folder)
        return [prompt_of(model, messages=HELLO, **fields)[:5] for fields in ({}, {"tools": TOOLS})]

    plain, for_tools = "plain{{ messages[0].content }}", "tools{{ tools }}{{ messages[0].content }}<tool_call>"
    named = {"default": plain, "tool_use": for_tools, "rag": "{% broken"}
    for saved in ([{"name": name, "template": text} for name, text in named.items()], named):
        write(folder / "tokenizer_config.json", chat_template=saved)
        assert prompts() == ["plain", "tools"]
    (folder / "chat_template.jinja").write_text(plain.replace("plain", "PLAIN"))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(for_tools.replace("tools{", "TOOLS{"))
    assert prompts() == ["PLAIN", "TOOLS"]


def test_a_template_that_reads_no_messages_is_warned_of(folder, caplog):
    load(folder, "{{ prompt }}")
    assert "never reads `messages`" in caplog.text


def test_only_completions_get_the_tokenizers_start_token_and_nothing_is_truncated(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokenizer["post_processor"]["single"].insert(0, {"SpecialToken": {"id": "<|start|>", "type_id": 0}})
    tokenizer["post_processor"]["special_tokens"] = {
        "<|start|>": {"id": "<|start|>", "ids": [1], "tokens": ["<|start|>"]}
    }
    tokenizer["truncation"] = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    write(folder / "tokenizer.json", **tokenizer)
    model = load(folder, "{{ '<|end|>' * 3 }}")
    assert completion_spec(model, b'{"prompt": "<|end|><|end|><|end|>"}').jobs[0].prompt == [1, 2, 2, 2]
    assert chat_spec(model, json.dumps({"messages": HELLO}).encode()).jobs[0].prompt == [2, 2, 2]


def test_end_tokens_are_gathered_from_every_file(folder):
    write(folder / "generation_config.json", eos_token_id=[7, 9])
    write(folder / "tokenizer_config.json", eos_token="<|end|>")
    assert load(folder, eos_token_id=0).end_tokens == [0, 2, 7, 9]


def test_omitted_sampling_fields_come_from_the_generation_config(folder):
    def sampling(**fields):
        chosen = completion_spec(load(folder), json.dumps({"prompt": "a", **fields}).encode()).jobs[0].sampling
        return chosen.temperature, chosen.top_p, chosen.top_k, chosen.repetition_penalty

    assert sampling() == (1.0, 1.0, 0, 1.0)
    write(folder / "generation_config.json", temperature=0.6, top_p=0.9, top_k=20, repetition_penalty=1.1)
    assert sampling(temperature=None) == (0.6, 0.9, 20, 1.1)
    assert sampling(temperature=1, top_p=1, top_k=-1, repetition_penalty=1) == (1.0, 1.0, 0, 1.0)
    write(folder / "generation_config.json", temperature=0.6, do_sample=False)
    assert sampling()[0] == 0
    assert sampling(temperature=0.5)[0] == 0.5


def test_min_p_comes_from_the_request_or_the_generation_config(folder):
    def min_p(**fields):
        return completion_spec(load(folder), json.dumps({"prompt": "a", **fields}).encode()).jobs[0].sampling.min_p

    assert (min_p(), min_p(min_p=0.3)) == (0, 0.3)
    write(folder / "generation_config.json", min_p=0.1)
    assert (min_p(), min_p(min_p=0)) == (0.1, 0)


def test_a_generation_setting_that_is_not_applied_is_named(folder, caplog):
    write(folder / "generation_config.json", num_beams=1, typical_p=0.1)
    load(folder)
    assert ["typical_p" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("file_name", "content", "words"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "not a usable tokenizer"),
        ("tokenizer_config.json", b"{", "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "--chat-template"),
        ("chat_template.jinja", b"\xff", "not UTF-8"),
        ("chat_template.jinja", b"\n{% for %}", r"chat_template.jinja does not compile \(line 2"),
        ("chat_template.jinja", b"{{ 1 | unheard_of }}", "unheard_of"),
        ("generation_config.json", b'{"temperature": -1}', "generation_config.json .*temperature"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id in generation_config.json"),
    ],
)
def test_a_broken_file_is_refused_in_one_line(folder, file_name, content, words):
    (folder / file_name).unlink() if content is None else (folder / file_name).write_bytes(content)
    with pytest.raises(Refused, match=words) as refusal:
        load(folder)
    assert "\n" not in str(refusal.value)


def test_a_misspelt_template_path_is_not_taken_for_a_template(folder):
    with pytest.raises(Refused, match=r"--chat-template.*missing\.jinja"):
        load(folder, str(folder / "missing.jinja"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("{% for i in [1, 2, 3] %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "1"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}!", "hello!"),
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_what_published_templates_use(source, expected):
    assert ChatTemplate(source, {}).render(HELLO, {"enable_thinking": False}) == expected


@pytest.mark.parametrize(
    "source", ["{% set x = deep | tojson(indent=4) %}", "{% for i in range(999) %}{{ 'a' * 99999 }}{% endfor %}"]
)
def test_a_prompt_cannot_grow_without_bound(source):
    deep = json.loads("[" * 100 + "0," * 99_999 + "0" + "]" * 100)
    with pytest.raises(ApiError, match="longer than 16,777,216 characters"):
        ChatTemplate(source, {}).render(HELLO, {"deep": deep})


def test_a_template_can_ask_for_the_date():
    before = date.today()
    today = ChatTemplate("{{ strftime_now('%Y-%m-%d') }}", {}).render(HELLO, {})
    assert before <= date.fromisoformat(today) <= date.today()


def test_developer_is_system_unless_the_template_knows_it():
    messages = [{"role": "developer", "content": ""}]
    assert ChatTemplate("{{ messages[0].role }}", {}).render(messages, {}) == "system"
    assert ChatTemplate("{{ messages[0].role == 'developer' }}", {}).render(messages, {}) == "True"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_400(source, words):
    with pytest.raises(ApiError, match=words) as refusal:
        ChatTemplate(source, {}).render(HELLO, {})
    assert (refusal.value.status, refusal.value.param) == (400, "messages")


def test_a_model_that_is_dropped_frees_its_tokenizer_at_once(folder):
    """A front end's full collections are so rare that each update would otherwise leave a tokenizer behind."""
    model = load(folder)
    model.vocabulary.label_of(50)
    stops_of(model.vocabulary, ("stop",), frozenset())
    vocabulary = weakref.ref(model.vocabulary)
    del model
    assert vocabulary() is None
