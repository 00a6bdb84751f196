"""Text to token ids, and each token id to the bytes that it stands for."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tokenizers

from worker.models.tokenizer import load_tokenizer, special_ids

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(others)}


_BYTE_OF_LETTER = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self.tokenizer_json = tokenizer_json
        self._tokenizer = load_tokenizer(tokenizer_json)
        self.special_ids = special_ids(self._tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        lead_ids = self._tokenizer.encode("a", add_special_tokens=False).ids
        lead_length = len(self._tokenizer.decode(lead_ids, skip_special_tokens=False))
        # Cached methods would form a cycle with `self`, and keep a replaced model's tokenizer in memory.
        self.bytes_of = cache(partial(_bytes_of, self._tokenizer, lead_ids, lead_length))
        self.label_of = cache(partial(_label_of, self.bytes_of))
        spaced = self._tokenizer.encode(" a", add_special_tokens=False).ids
        # Some tokenizers, such as Llama 2's, put a space before each text and drop it when they decode.
        spaces_in_tokens = b"".join(map(self.bytes_of, spaced)).count(b" ")
        self.drops_first_space = self._tokenizer.decode(spaced).count(" ") < spaces_in_tokens

    def encode(self, text: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        """Releases the GIL while it works, which before tokenizers 1.0 only a batch does."""
        encodings: list[tokenizers.Encoding] = self._tokenizer.encode_batch(
            [text], add_special_tokens=add_special_tokens
        )
        return encodings[0]

    def spelling_of(self, token_id: int) -> str:
        """A token as tokenizer.json has it."""
        return self._tokenizer.id_to_token(token_id) or ""

    def fewest_tokens(self, text: str) -> int:
        """A lower bound on the length of `text` in tokens, at no cost."""
        return len(text) // self._longest_token

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id


def _bytes_of(tokenizer: Any, lead_ids: list[int], lead_length: int, token_id: int) -> bytes:
    spelling = tokenizer.id_to_token(token_id)
    if spelling is None:  # a model's vocabulary may be padded past its tokenizer's
        return b""
    # SentencePiece decoders drop the space that starts a text, so the token is decoded behind another.
    text: str = tokenizer.decode([*lead_ids, token_id], skip_special_tokens=False)[lead_length:]
    if "\ufffd" in text:  # part of a character, whose bytes only the spelling tells
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
    return text.encode()


def _label_of(bytes_of: Callable[[int], bytes], token_id: int) -> str:
    """A token's name among log-probabilities. Tokens that are not text by themselves still get distinct ones."""
    data = bytes_of(token_id)
    try:
        return data.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
