"""Which tokens a grammar allows next, from llguidance.

This calls the library's C interface (`llguidance.h`), because its Python one holds the GIL while it builds a
tokenizer: for up to a second, in which no other thread could take a step.
"""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_ERROR_BYTES = 1024
_OPTIONS_WORDS = 64  # ample for an `LlgConstraintInit`, which the library fills in


class GrammarError(Exception):
    pass


class _TokenizerInit(ctypes.Structure):
    _fields_ = (
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_void_p),
        ("token_bytes", c_void_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
    )


@cache
def _library() -> ctypes.CDLL:
    from llguidance import _lib  # Only a process that meets a grammar pays for this.

    library = ctypes.CDLL(_lib.__file__)
    for name, result, arguments in [
        ("new_tokenizer", c_void_p, [c_void_p, c_char_p, c_size_t]),
        ("free_tokenizer", None, [c_void_p]),
        ("constraint_init_set_defaults", None, [c_void_p, c_void_p]),
        ("new_matcher", c_void_p, [c_void_p, c_char_p, c_char_p]),
        ("clone_matcher", c_void_p, [c_void_p]),
        ("free_matcher", None, [c_void_p]),
        ("matcher_get_error", c_char_p, [c_void_p]),
        ("matcher_get_mask_byte_size", c_size_t, [c_void_p]),
        ("matcher_compute_mask_into", c_int32, [c_void_p, c_void_p, c_size_t]),
        ("matcher_consume_token", c_int32, [c_void_p, c_uint32]),
    ]:
        function = getattr(library, f"llg_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class Matcher:
    """A place in a grammar. Its methods raise `GrammarError`."""

    def __init__(self, pointer: int, vocab_size: int) -> None:
        self._pointer, self._vocab_size = pointer, vocab_size
        weakref.finalize(self, _library().llg_free_matcher, pointer)
        self._bits = np.empty(_library().llg_matcher_get_mask_byte_size(pointer), np.uint8)
        self._bits_address = self._bits.ctypes.data

    def copy(self) -> "Matcher":
        return Matcher(_library().llg_clone_matcher(self._pointer), self._vocab_size)

    def consume(self, token: int) -> None:
        self._check(_library().llg_matcher_consume_token(self._pointer, token))

    def allowed(self, end_tokens: list[int]) -> NDArray[np.bool_]:
        """For each token, whether it may come next. The end tokens may exactly when the text is complete."""
        self._check(_library().llg_matcher_compute_mask_into(self._pointer, self._bits_address, len(self._bits)))
        allowed = np.unpackbits(self._bits, bitorder="little").view(np.bool_)
        allowed[end_tokens] = allowed[self._vocab_size]
        return allowed[: self._vocab_size]

    def _check(self, status: int) -> None:
        if status < 0:
            error = _library().llg_matcher_get_error(self._pointer) or b"llguidance gave no cause"
            raise GrammarError(error.decode(errors="replace").split("\n<state>")[0].strip())


class Compiler:
    """Makes matchers for one tokenizer. Both building it and `compile` are slow, and let other threads run."""

    def __init__(self, tokenizer_file: Path, vocab_size: int) -> None:
        library, self._vocab_size = _library(), vocab_size
        # The library's end token is one past the vocabulary, and stands for whichever ones a request has.
        settings = _TokenizerInit(
            vocab_size=vocab_size + 1,
            tok_eos=vocab_size,
            tokenizer_json=tokenizer_file.read_bytes().removeprefix(b"\xef\xbb\xbf"),
            use_approximate_greedy_tokenize_fn=True,
        )
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        if not (tokenizer := library.llg_new_tokenizer(ctypes.byref(settings), error, _ERROR_BYTES)):
            raise GrammarError(f"llguidance cannot use {tokenizer_file.name}: {error.value.decode(errors='replace')}")
        weakref.finalize(self, library.llg_free_tokenizer, tokenizer)
        self._options = (c_size_t * _OPTIONS_WORDS)()
        library.llg_constraint_init_set_defaults(self._options, tokenizer)

    def compile(self, grammar: str) -> Matcher:
        """`grammar` is in llguidance's serialized form. Raises `GrammarError`."""
        matcher = Matcher(_library().llg_new_matcher(self._options, b"llguidance", grammar.encode()), self._vocab_size)
        matcher.allowed([])  # This finds what is wrong with it, and is the slowest mask.
        return matcher
