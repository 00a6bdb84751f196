"""Checks the fields that end an answer or ban tokens from it, and converts them to the lists that a worker takes."""

from collections.abc import Sequence

from launcher.frontend.errors import invalid, printable
from launcher.frontend.vocabulary import Vocabulary

# A worker goes through each of these lists for each token.
MAX_STOP_TOKENS = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_TOKENS = 32


def end_tokens_with(end_tokens: Sequence[int], stop_token_ids: Sequence[int], vocab_size: int) -> list[int]:
    """For `Job.end_tokens`. `end_tokens` are the model's, or none under `ignore_eos`."""
    _check_ids("stop_token_ids", stop_token_ids, MAX_STOP_TOKENS, vocab_size)
    return sorted({*end_tokens, *stop_token_ids})


def check_min_tokens(min_tokens: int, max_tokens: int) -> None:
    if not 0 <= min_tokens <= max_tokens:
        raise invalid("min_tokens", f"it must be from 0 to {max_tokens}, the most tokens that the answer may have")


def bad_word_tokens(
    vocabulary: Vocabulary, vocab_size: int, end_tokens: Sequence[int], words: Sequence[str], ids: Sequence[int] = ()
) -> list[list[int]]:
    """For `Sampling.bad_words`: each word with and without a space before it, and each of `ids` by itself.

    `end_tokens` are the job's.
    """
    _check_ids("bad_words_token_ids", ids, MAX_BAD_WORDS, vocab_size)
    if len(words) > MAX_BAD_WORDS:
        raise invalid("bad_words", f"it may have at most {MAX_BAD_WORDS} words")
    runs: set[tuple[int, ...]] = {(token_id,) for token_id in ids}
    for word in words:
        bare = word.lstrip()
        runs.update(_tokens_of(vocabulary, text) for text in ([bare, f" {bare}"] if bare else [word]))
    runs = {run for run in runs if max(run) < vocab_size}  # The model cannot write the others.
    if runs and len({*end_tokens, *(run[-1] for run in runs)}) >= vocab_size:
        raise invalid("bad_words", "it could leave the model no token to write")
    return sorted(map(list, runs))


def _tokens_of(vocabulary: Vocabulary, word: str) -> tuple[int, ...]:
    may_fit = vocabulary.fewest_tokens(word) <= MAX_BAD_WORD_TOKENS
    token_ids = vocabulary.encode(word, add_special_tokens=False).ids if may_fit else []
    if not 0 < len(token_ids) <= MAX_BAD_WORD_TOKENS:
        raise invalid("bad_words", f"'{printable(word)}' must make from 1 to {MAX_BAD_WORD_TOKENS} tokens")
    return tuple(token_ids)


def _check_ids(field: str, token_ids: Sequence[int], most: int, vocab_size: int) -> None:
    if len(token_ids) > most:
        raise invalid(field, f"it may have at most {most} token ids")
    if not all(0 <= token_id < vocab_size for token_id in token_ids):
        raise invalid(field, f"each token id must be from 0 to {vocab_size - 1}")
