"""Which tokens a grammar allows next, from llguidance.

This calls the library's C interface (`llguidance.h`), because its Python one holds the GIL while it builds a
tokenizer: for up to a second, in which no other thread could take a step.
"""

import ctypes
import weakref
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache

import numpy as np
from numpy.typing import NDArray

_ERROR_BYTES = 1024
# Each limit in a worker, and in a front end's trial. That is tighter, since an answer may go where no trial went.
# The library's defaults fail in mid-answer on 500 optional properties, or on one repetition within another.
_LIMITS = {
    "max_items_in_row": (200_000, 50_000),
    "initial_lexer_fuel": (20_000_000, 5_000_000),
    "step_lexer_fuel": (8_000_000, 2_000_000),  # about 14,000 a millisecond
    "step_max_items": (4_000_000, 1_000_000),  # about 20,000 a millisecond
    "max_lexer_states": (250_000, 25_000),  # They add up over an answer, at 1 or 2 kB each.
}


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


class _ConstraintInit(ctypes.Structure):
    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
        ("later_fields", c_size_t * 64),  # The library fills in whatever its version has.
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

    def mask(self, end_tokens: list[int]) -> NDArray[np.uint8]:
        """A bit for each token: whether it may come next. The end tokens may exactly when the text is complete."""
        self._check(_library().llg_matcher_compute_mask_into(self._pointer, self._bits_address, len(self._bits)))
        mask = bytearray(self._bits)
        # The library's end token is one past the vocabulary. Its bit moves to the request's own end tokens.
        end_byte, end_bit = self._vocab_size // 8, 1 << (self._vocab_size % 8)
        is_complete = mask[end_byte] & end_bit
        mask[end_byte] &= ~end_bit
        for token in end_tokens:
            if is_complete:
                mask[token // 8] |= 1 << (token % 8)
            else:
                mask[token // 8] &= ~(1 << (token % 8))
        return np.frombuffer(mask, np.uint8)

    def allowed(self, end_tokens: list[int]) -> NDArray[np.bool_]:
        """The mask, unpacked."""
        return np.unpackbits(self.mask(end_tokens), count=self._vocab_size, bitorder="little").view(np.bool_)

    def _check(self, status: int) -> None:
        if status < 0:
            error = _library().llg_matcher_get_error(self._pointer) or b"llguidance gave no cause"
            raise GrammarError(error.decode(errors="replace").split("\n<state>")[0].strip())


class Compiler:
    """Makes matchers for one tokenizer. Both building it and `compile` are slow, and let other threads run."""

    def __init__(self, tokenizer_json: str, vocab_size: int, *, for_trial: bool = False) -> None:
        library, self._vocab_size = _library(), vocab_size
        # The library's end token is one past the vocabulary, and stands for whichever ones a request has.
        settings = _TokenizerInit(
            vocab_size=vocab_size + 1,
            tok_eos=vocab_size,
            tokenizer_json=tokenizer_json.encode(),
            use_approximate_greedy_tokenize_fn=True,
        )
        error = ctypes.create_string_buffer(_ERROR_BYTES)
        if not (tokenizer := library.llg_new_tokenizer(ctypes.byref(settings), error, _ERROR_BYTES)):
            raise GrammarError(f"llguidance cannot use the tokenizer: {error.value.decode(errors='replace')}")
        weakref.finalize(self, library.llg_free_tokenizer, tokenizer)
        self._options = _ConstraintInit()
        library.llg_constraint_init_set_defaults(ctypes.byref(self._options), tokenizer)
        self._options.log_stderr_level = 0  # Its warnings and its verbose errors quote schemas and answers.
        self._options.verbose_errors = False
        for name, (in_worker, in_trial) in _LIMITS.items():
            setattr(self._options, name, in_trial if for_trial else in_worker)

    def compile(self, grammar: str) -> Matcher:
        """`grammar` is in llguidance's serialized form. Raises `GrammarError`."""
        pointer = _library().llg_new_matcher(ctypes.byref(self._options), b"llguidance", grammar.encode())
        matcher = Matcher(pointer, self._vocab_size)
        matcher.mask([])  # This finds what is wrong with it, and is the slowest mask.
        return matcher
