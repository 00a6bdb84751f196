"""Folders as fine-tuning tools and older releases save them. The expected values are those of transformers 5.27."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from ipc.errors import Refused
from ipc.sampling import Token
from launcher.frontend.reply.choice import make_choices
from launcher.model.files import content_digest, prepare_model
from launcher.protocol.jobs import Output
from launcher.settings.config import Config
from launcher.settings.rules import resolve
from tests.chats import chat_spec, completion_spec
from tests.served import served_model
from tests.unit.runner_harness import Replica, Sequence
from tests.unit.test_api_text import sentencepiece_json
from worker.models.checkpoint import Checkpoint
from worker.models.spec import describe
from worker.ops.bfloat16 import widen

TINY = Path(__file__).parents[1] / "data/models/tiny-llama"
TOKENIZER = json.loads((TINY / "tokenizer.json").read_bytes())
NONE_ADDED = TOKENIZER | {"added_tokens": []}
NONE_SPECIAL = TOKENIZER | {"added_tokens": [token | {"special": False} for token in TOKENIZER["added_tokens"]]}
LLAMA_2 = json.loads(sentencepiece_json())
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(folder, tokenizer=TOKENIZER, **files):
    for name, content in {"tokenizer": tokenizer, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    template = "{{ messages[0].content }}"
    return served_model(folder, vocab_size=386, chat_template=template)


def ids_of(model, text):
    return model.vocabulary.encode(text, add_special_tokens=False).ids


def listing(**tokens):
    return {"added_tokens_decoder": {key.removeprefix("id"): token for key, token in tokens.items()}}


def special(content, **flags):
    return {"content": content, "special": True, **flags}


def answer(model, token_ids, spec=completion_spec, **fields):
    """The streamed text and finish reason, for tokens that run into `max_tokens`."""
    given = {"prompt": "a"} if spec is completion_spec else {"messages": [{"role": "user", "content": "a"}]}
    [choice] = make_choices(model.vocabulary, spec(model, json.dumps(given | {"stream": True} | fields).encode()))
    text = ""
    for count, token_id in enumerate(token_ids, 1):
        if piece := choice.add(Output(Token(token_id), "length" if count == len(token_ids) else None, 0)):
            text += piece.text
            if piece.finish_reason:
                break
    return text, piece.finish_reason


@pytest.mark.parametrize(
    ("tokenizer", "files", "text", "expected"),
    [
        (NONE_ADDED, {"tokenizer_config": listing(id2=special("<|end|>")) | {"eos_token": "<|end|>"}}, "<|end|>", [2]),
        (NONE_ADDED, {"tokenizer_config": {"eos_token": {"content": "<|end|>"}}}, "<|end|>", [2]),
        (NONE_SPECIAL, {"tokenizer_config": {"eos_token": "<|end|>"}}, "<|end|>", [2]),
        (
            TOKENIZER,
            {"tokenizer_config": listing(id385=special("<y>"), id384={"content": "<x>"}) | {"eos_token": "<y>"}},
            "<x><y>",
            [384, 385],
        ),
        (
            TOKENIZER,
            {"tokenizer_config": listing(id2=special("<|end|>", lstrip=True)) | {"eos_token": "<|end|>"}},
            "  <|end|>",
            [2],
        ),
        (
            TOKENIZER,
            {"added_tokens": {"<y>": 385, "<x>": 384}, "special_tokens_map": {"eos_token": "<y>"}},
            "<x><y>",
            [384, 385],
        ),
        (
            TOKENIZER,
            {"tokenizer_config": {"additional_special_tokens": ["<x>"], "eos_token": "<y>"}},
            "<x><y>",
            [385, 384],
        ),
    ],
)
def test_a_token_that_any_file_adds_is_one_token_and_can_end_an_answer(tmp_path, tokenizer, files, text, expected):
    model = load(tmp_path, tokenizer, **files)
    assert ids_of(model, text) == expected
    assert model.end_tokens == expected[-1:] and expected[-1] in model.vocabulary.special_ids


def test_tokens_that_cannot_have_their_ids_are_warned_of(tmp_path, caplog):
    model = load(tmp_path, tokenizer_config=listing(id390=special("<x>"), id391=special("<y>"), id392=special("<z>")))
    assert ids_of(model, "<x><y>") == [384, 385] and max(ids_of(model, "<z>")) < 384
    assert ["'<x>', '<y>'" in caplog.messages[0], "no embeddings" in caplog.messages[1]] == [True, True]


def test_the_map_of_special_tokens_counts_only_in_the_older_layout(tmp_path):
    for newer, expected in [({}, "<|start|>"), (listing(), "<|pad|>")]:
        settings = {"bos_token": "<|pad|>", "chat_template": "{{ bos_token }}"} | newer
        load(tmp_path, tokenizer_config=settings, special_tokens_map={"bos_token": "<|start|>"})
        model = served_model(tmp_path)
        assert model.template.render([], {}) == expected


@pytest.mark.parametrize("listed", [[], {"x": {"content": "a"}}, {"1": "a"}, {"1": {}}])
def test_a_broken_list_of_tokens_is_refused(tmp_path, listed):
    with pytest.raises(Refused, match=r"added_tokens_decoder|not a usable tokenizer"):
        load(tmp_path, tokenizer_config={"added_tokens_decoder": listed})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [4, 0, 2]), ({"legacy": True}, [4, 0, 4]), ({"add_prefix_space": False}, [2, 0, 2])],
)
def test_llama_2s_settings_say_where_a_space_is_added(tmp_path, settings, expected):
    model = load(tmp_path, LLAMA_2, tokenizer_config={"tokenizer_class": "LlamaTokenizer"} | settings)
    assert ids_of(model, "a<unk>a") == expected


def test_a_chats_reply_loses_the_space_that_llama_2s_tokenizer_adds(tmp_path):
    model = load(tmp_path, LLAMA_2, tokenizer_config={"unk_token": "<unk>"})
    assert answer(model, [0, 4, 4], chat_spec)[0] == "a a"
    assert answer(model, [1, 4], chat_spec)[0] == " a"
    assert answer(model, [4, 4])[0] == " a a", "a completion goes on from its prompt"
    model = load(tmp_path, tokenizer_config={})
    assert answer(model, ids_of(model, " a"), chat_spec)[0] == " a"


@pytest.mark.parametrize("spec", [completion_spec, chat_spec])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("abc", "length")),
        ({"stop": "<|start|>"}, ("a", "stop")),
        ({"stop": "<|start|>c"}, ("ab", "stop")),
        ({"stop": "b<|pad|><|start|>"}, ("a", "stop")),
        ({"stop": ["<|start|>x", "start", "|"]}, ("abc", "length")),
        ({"stop": "bc"}, ("a", "stop")),
        ({"skip_special_tokens": False}, ("a<|start|>b<|pad|><|start|>c", "length")),
        ({"skip_special_tokens": False, "stop": "<|pad|>"}, ("a<|start|>b", "stop")),
    ],
)
def test_special_tokens_can_stop_an_answer_or_be_shown_in_it(tmp_path, spec, fields, expected):
    model = load(tmp_path)
    assert answer(model, ids_of(model, "a<|start|>b<|pad|><|start|>c"), spec, **fields) == expected


def test_a_special_token_that_is_spelt_out_stops_an_answer_too(tmp_path):
    model = load(tmp_path)
    assert answer(model, ids_of(model, "a<|sta") + ids_of(model, "rt|>b"), stop="<|start|>") == ("a", "stop")


def tied(folder, change=None):
    """tiny-llama, whose config now says that its embeddings are tied. `change` alters its tensors."""
    shutil.copytree(TINY, folder)
    config = json.loads((TINY / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    if change:
        saved = (TINY / "model.safetensors").read_bytes()
        headers = json.loads(saved[8 : 8 + int.from_bytes(saved[:8], "little")])
        with Checkpoint(TINY) as source:
            names = headers.keys() - {"__metadata__"}
            tensors = {name: widen(source.read(name, tuple(headers[name]["shape"]))) for name in names}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
    return prepare(folder)


def prepare(folder):
    return prepare_model(resolve(Config(model=str(folder), device="cpu", max_model_len=64)))


def greedy(files):
    model = served_model(files.folder)
    replica, sequence = Replica(files.folder, config=files.config), Sequence()
    tokens, answered = ids_of(model, "The quick brown fox jumps over the lazy dog"), []
    while len(answered) < 6:
        tokens = [int(np.argmax(replica.step([(sequence, tokens)])))]
        answered += tokens
    return answered


def test_an_output_layer_that_was_trained_apart_is_used(tmp_path, caplog):
    files = tied(tmp_path / "model")
    assert greedy(files) == [94, 365, 279, 264, 11, 157]
    assert "tie_word_embeddings" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop(HEAD),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDINGS)}),
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDINGS].copy()}),
    ],
)
def test_tied_embeddings_may_be_saved_under_either_name_or_both(tmp_path, caplog, change):
    assert greedy(tied(tmp_path / "model", change)) == [223] * 6
    assert "tie_word_embeddings" not in caplog.text


def test_a_difference_in_the_last_row_unties_and_leaves_stored_blocks_their_keys(tmp_path, monkeypatch, caplog):
    def change(tensors):
        tensors[HEAD] = tensors[EMBEDDINGS].copy()
        tensors[HEAD][-1, -1] += 1

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files = tied(tmp_path / "model", change)
    assert "tie_word_embeddings" in caplog.text
    as_saved = json.loads((files.folder / "config.json").read_bytes())
    assert content_digest(files) == content_digest(replace(files, config=as_saved))


@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "LLaMAForCausalLM"])
def test_an_architecture_is_known_as_other_tools_name_it(name):
    config = json.loads((TINY / "config.json").read_bytes())
    assert describe(config | {"architectures": [name]}) == describe(config)


def test_an_image_models_settings_may_be_nested(tmp_path):
    config = json.loads((TINY / "config.json").read_bytes())
    assert describe(config | {"tie_word_embeddings": True, "text_config": config}).tied_embeddings
    load(tmp_path, processor_config={"chat_template": "{{ messages }}"})
    model = served_model(tmp_path, config={"text_config": config})
    assert model.end_tokens == [2] and model.template


def test_an_empty_token_or_a_saved_key_is_no_token(tmp_path, caplog):
    model = load(tmp_path, tokenizer_config={"unk_token": "", "use_auth_token": "secret"})
    assert model.vocabulary.special_ids == set(range(7)) and not caplog.text


def test_an_adapter_is_refused_but_a_merged_one_is_served(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    assert prepare(folder).commit is None
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(Refused, match="merge it"):
        prepare(folder)
