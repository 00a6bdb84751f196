"""Detokenizing and stop strings: what a client sees does not depend on how the text was cut into tokens."""

import json
import random
from pathlib import Path

import pytest

from ipc.sampling import Sampling, Token
from launcher.frontend.reply.choice import make_choices
from launcher.frontend.reply.text import Detokenizer, StopFilter
from launcher.frontend.spec import RequestSpec
from launcher.frontend.vocabulary import Vocabulary
from launcher.protocol.jobs import Job, Output
from worker.models.tokenizer import load_tokenizer

BYTE_LEVEL = (Path(__file__).parents[1] / "data/models/tiny-llama/tokenizer.json").read_text(encoding="utf-8")
END = 2


def sentencepiece_json():
    pieces = ["<unk>", "▁", "a", "é", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "vocab": vocab, "merges": ["▁ a"]},
        }
    )


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(BYTE_LEVEL)


def ids_of(vocabulary, text):
    return vocabulary.encode(text, add_special_tokens=False).ids


def detokenize(vocabulary, token_ids):
    detokenizer = Detokenizer(vocabulary)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


def test_any_tokens_give_the_tokenizers_own_text(vocabulary):
    tokenizer = load_tokenizer(BYTE_LEVEL)
    for seed in range(300):
        token_ids = random.Random(seed).choices(range(384), k=40)
        assert "".join(detokenize(vocabulary, token_ids)) == tokenizer.decode(token_ids), seed


def test_a_split_character_comes_out_whole(vocabulary):
    assert detokenize(vocabulary, ids_of(vocabulary, "🐎")) == ["", "", "", "🐎", ""]


def test_an_answer_cut_inside_a_character_says_so_only_at_its_end(vocabulary):
    assert detokenize(vocabulary, ids_of(vocabulary, "🐎")[:2]) == ["", "", "\ufffd"]


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    vocabulary = Vocabulary(sentencepiece_json())
    assert detokenize(vocabulary, ids_of(vocabulary, "a é马 a")) == [" a", " ", "é", "", "", "马", " a", ""]


def test_every_token_has_a_label_of_its_own_even_past_the_tokenizer(vocabulary):
    assert len({vocabulary.label_of(token_id) for token_id in range(400)}) == 400
    assert vocabulary.label_of(END) == "<|end|>"
    assert vocabulary.label_of(ids_of(vocabulary, "🐎")[0]) == "bytes:\\xf0"
    assert detokenize(vocabulary, [399]) == ["", ""]


def test_fewest_tokens_is_a_lower_bound(vocabulary):
    for text in ["<|IMAGE_PLACEHOLDER|>" * 50, " " * 1000, "Shipment " * 100]:
        assert 0 < vocabulary.fewest_tokens(text) <= len(ids_of(vocabulary, text))


def cut_at_stop(text, stops):
    """The oracle reads one character at a time. Returns the answer, and how many characters it took to know it."""
    for end in range(1, len(text) + 1):
        if completed := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, completed))], end
    return text, None


def test_stop_strings_however_the_text_is_cut():
    for seed in range(3000):
        rng = random.Random(seed)
        text = "".join(rng.choices("ab马", k=rng.randrange(30)))
        stops = ["".join(rng.choices("ab马", k=rng.randint(1, 6))) for _ in range(rng.randrange(4))]
        expected, stop_end = cut_at_stop(text, stops)

        stop_filter, sent, read = StopFilter(stops), "", 0
        while read < len(text) and not stop_filter.stopped:
            piece = text[read : read + rng.randrange(6)]
            read += len(piece)
            sent += stop_filter.push(piece)
            assert expected.startswith(sent), f"seed {seed} leaked"
            assert stop_filter.stopped == (stop_end is not None and read >= stop_end), f"seed {seed}"
            held = text[len(sent) : read]
            assert not held or stop_filter.stopped or any(stop.startswith(held) for stop in stops), f"seed {seed}"
        assert sent + stop_filter.flush() == expected, f"seed {seed}"


def answer(vocabulary, token_ids, stops, last_reason, *, streamed, min_tokens=0, **fields):
    jobs = [Job([1], Sampling(min_tokens=min_tokens), 100, [END])]
    [choice] = make_choices(vocabulary, RequestSpec(jobs, 1, stops, streamed, False, False, None, **fields))
    deltas = []
    for count, token_id in enumerate(token_ids, 1):
        if delta := choice.add(Output(Token(token_id), last_reason if count == len(token_ids) else None, 0)):
            deltas.append(delta)
            if delta.finish_reason:
                return deltas


def test_a_streams_deltas_add_up_to_the_whole_answer(vocabulary):
    for seed in range(300):
        rng = random.Random(seed)
        token_ids = rng.choices(range(384), k=30)
        text = "".join(detokenize(vocabulary, token_ids))
        start = rng.randrange(len(text))
        stops = [text[start : start + 4] + rng.choice(["", "never"])]
        reason = rng.choice(["stop", "length"])

        [whole] = answer(vocabulary, token_ids, stops, reason, streamed=False)
        deltas = answer(vocabulary, token_ids, stops, reason, streamed=True)
        assert "".join(delta.text for delta in deltas) == whole.text, seed
        assert [token for delta in deltas for token in delta.tokens] == whole.tokens, seed
        assert [offset for delta in deltas for offset in delta.offsets] == whole.offsets, seed
        assert all(delta.text and not delta.finish_reason for delta in deltas[:-1]), seed
        assert [delta.is_first for delta in deltas] == [True] + [False] * (len(deltas) - 1), seed
        assert deltas[-1].finish_reason == whole.finish_reason, seed


def test_an_end_token_is_counted_but_has_no_text_even_if_ordinary(vocabulary):
    token_ids = ids_of(vocabulary, "x") + ids_of(vocabulary, "y")
    [whole] = answer(vocabulary, token_ids, [], "stop", streamed=False)
    assert (whole.text, len(whole.tokens), whole.finish_reason) == ("x", 2, "stop")


def test_a_held_prefix_is_released_when_the_answer_ends(vocabulary):
    deltas = answer(vocabulary, ids_of(vocabulary, "x") + ids_of(vocabulary, "y"), ["xyz"], "length", streamed=True)
    assert [(delta.text, delta.finish_reason) for delta in deltas] == [("xy", "length")]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("stops", "fields", "expected"),
    [
        (["yz"], {"includes_stop": True}, "xyz"),
        ([], {"includes_stop": True}, "xyzxyzq"),  # whose end token is an ordinary one
        (["yz"], {"min_tokens": 2}, "x"),  # It may start within the least number of tokens, but not end there.
        (["yz"], {"min_tokens": 3}, "xyzx"),
        (["y", "xyzw"], {"min_tokens": 2}, "xyzx"),  # One that was passed is not found again in what is held.
        (["yz"], {"min_tokens": 3, "includes_stop": True}, "xyzxyz"),
    ],
)
def test_a_stop_may_be_kept_and_waits_for_min_tokens(vocabulary, streamed, stops, fields, expected):
    token_ids = [vocabulary.id_of(letter) for letter in "xyzxyzq"]
    deltas = answer(vocabulary, token_ids, stops, "stop", streamed=streamed, **fields)
    assert ("".join(delta.text for delta in deltas), deltas[-1].finish_reason) == (expected, "stop")


def test_a_special_end_token_stays_hidden_where_stops_are_kept(vocabulary):
    [whole] = answer(vocabulary, [vocabulary.id_of("x"), END], [], "stop", streamed=False, includes_stop=True)
    assert whole.text == "x"
