"""Turns what requests ask of their tokens into a step's `Draws`, and what was drawn back into tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ipc.sampling import Sampling, Token
from worker.bans import Bans
from worker.draws import DRAW, EDIT, FAILED, NONE, Drawn, Draws
from worker.matcher import GrammarError, Matcher
from worker.sequence import Chunk

_FLOAT32 = np.finfo(np.float32)
_NO_EDITS, _NO_MASKS = np.empty(0, EDIT), np.empty((0, 0), np.uint8)


class RuledOut(GrammarError):
    """A request contradicts itself."""


def draw_of(sampling: Sampling) -> bytes:
    """The part of a DRAW that is the same for all of a request's rows."""
    draw = np.zeros(1, DRAW)
    for name in ("seed", "choice", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"):
        draw[name] = getattr(sampling, name)
    draw["coldness"] = 1 / max(sampling.temperature, float(_FLOAT32.tiny)) if sampling.temperature else 0
    draw["top_k"] = min(sampling.top_k, np.iinfo(np.int32).max)
    draw["alternatives"] = NONE if sampling.logprobs is None else sampling.logprobs
    draw["given"] = draw["mask"] = NONE
    return draw.tobytes()


def edits_of(sampling: Sampling, tokens: list[int], prompt_len: int) -> NDArray[Any] | None:
    """In order of token. None if the request has neither bias nor penalties."""
    if not (sampling.bias_tokens or sampling.has_penalties):
        return None
    repeats = np.array(tokens if sampling.has_penalties else [], np.int32)
    edited = np.union1d(repeats, np.array(sampling.bias_tokens, np.int32))
    edits = np.zeros(len(edited), EDIT)
    edits["token"] = edited
    edits["bias"][edited.searchsorted(sampling.bias_tokens)] = sampling.bias_values
    edits["is_repeat"][edited.searchsorted(repeats)] = True
    np.add.at(edits["count"], edited.searchsorted(repeats[prompt_len:]), 1)
    return edits


def after_token(edits: NDArray[Any], token: int) -> NDArray[Any]:
    """The edits of a request with penalties, once its answer has one more token."""
    place = int(edits["token"].searchsorted(token))
    if place == len(edits) or edits["token"][place] != token:
        return np.concatenate([edits[:place], np.array([(token, 0, True, 1)], EDIT), edits[place:]])
    edits = edits.copy()
    edits["is_repeat"][place] = True
    edits["count"][place] += 1
    return edits


def prepare_draws(chunks: list[Chunk]) -> Draws | None:
    """None if no row wants logits.

    It also changes the chunks: it cuts a draft to what the grammar allows, and sets `error` if a grammar fails.
    """
    templates: list[bytes] = []
    positions: list[int] = []
    givens: dict[int, int] = {}
    masks: dict[int, NDArray[np.uint8]] = {}
    edits: dict[int, NDArray[Any]] = {}
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.scored:
            givens.update(enumerate(sequence.tokens[chunk.start + 1 : chunk.end + 1], len(positions)))
            positions += range(chunk.start + 1, chunk.start + 1 + chunk.scored)
            templates.append(sequence.draw * chunk.scored)
        if not chunk.samples:
            continue
        if sequence.matcher:
            masks.update(enumerate(_masks(chunk, sequence.matcher), len(positions)))
        if (own := sequence.edits) is not None:
            edits[len(positions)] = own
            for row, token in enumerate(chunk.drafts, len(positions) + 1):
                edits[row] = own = after_token(own, token) if sequence.placed.sampling.has_penalties else own
        if sequence.bans and not sequence.matcher:
            for row, banned in enumerate(_banned(chunk, sequence.bans), len(positions)):
                if banned:
                    edits[row] = _with_bans(edits.get(row, _NO_EDITS), banned)
        positions.append(chunk.end)
        templates.append(sequence.draw)
        if drafts := len(chunk.drafts):
            positions += range(chunk.end + 1, chunk.end + 1 + drafts)
            templates.append(sequence.draw * drafts)
    if not positions:
        return None
    rows = np.frombuffer(bytearray().join(templates), DRAW)
    rows["position"] = positions
    if givens:
        rows["given"][list(givens)] = list(givens.values())
        rows["alternatives"][list(givens)] = rows["alternatives"][list(givens)].clip(0)
    if masks:
        rows["mask"][list(masks)] = range(len(masks))
    if edits:
        rows["edits"][list(edits)] = list(map(len, edits.values()))
        rows["first_edit"] = rows["edits"].cumsum() - rows["edits"]
    all_edits = np.frombuffer(b"".join(edits.values()), EDIT) if edits else _NO_EDITS  # type: ignore[arg-type]
    return Draws(rows, all_edits, np.stack(list(masks.values())) if masks else _NO_MASKS)


def read_tokens(draws: Draws, drawn: Drawn, rows: range, vocab_size: int) -> list[Token]:
    """These rows' tokens, up to the first that failed."""
    tokens = []
    for row in rows:
        if (token := int(drawn.ids[row])) == FAILED:
            break
        if (count := min(int(draws.rows["alternatives"][row]), vocab_size)) == NONE:
            tokens.append(Token(token))
        else:
            tops = drawn.top_ids[row, :count].tolist(), drawn.top_logprobs[row, :count].tolist()
            tokens.append(Token(token, float(drawn.logprobs[row]), *tops))
    return tokens


def _masks(chunk: Chunk, matcher: Matcher) -> list[NDArray[np.uint8]]:
    """For the chunk's own token, and for the one after each token of its draft."""
    masks: list[NDArray[np.uint8]] = []
    try:
        masks.append(_mask(chunk, matcher, 0))
        ahead = matcher.copy() if chunk.drafts else matcher
        for token in chunk.drafts:
            is_allowed = (masks[-1][token // 8] >> (token % 8)) & 1
            if not is_allowed:
                break
            ahead.consume(token)
            masks.append(_mask(chunk, ahead, len(masks)))
    except GrammarError as error:
        if not masks:  # A failure within the draft is not yet the request's.
            chunk.error = error.with_traceback(None)  # whose frames hold the chunk
    del chunk.drafts[max(len(masks) - 1, 0) :]
    return masks


def _mask(chunk: Chunk, matcher: Matcher, drafted: int) -> NDArray[np.uint8]:
    """The grammar's mask, less the banned tokens. `min_tokens` gives way if only an end token is allowed.

    Bans are applied here so that a mask with no token is seen before the step. A sampler would report it just as it
    reports logits that are not finite, and the worker would be suspected of a fault.
    """
    sequence = chunk.sequence
    mask = matcher.mask(sequence.placed.end_tokens)
    if bans := sequence.bans:
        mask = _without(mask, bans.word_ends(sequence.tokens, chunk.drafts[:drafted]))
        if (unended := _without(mask, bans.early_ends(chunk.end + drafted))).any():
            return unended
    if not mask.any():
        raise RuledOut("its grammar allows no token here but those that bad_words or stop_token_ids rule out")
    return mask


def _without(mask: NDArray[np.uint8], tokens: list[int]) -> NDArray[np.uint8]:
    mask, ids = mask.copy(), np.array(tokens, np.intp)
    np.bitwise_and.at(mask, ids // 8, ~(1 << ids % 8).astype(np.uint8))
    return mask


def _banned(chunk: Chunk, bans: Bans) -> Iterator[list[int]]:
    """For the chunk's own token, and for the one after each token of its draft."""
    for drafted in range(len(chunk.drafts) + 1):
        yield bans.word_ends(chunk.sequence.tokens, chunk.drafts[:drafted]) + bans.early_ends(chunk.end + drafted)


def _with_bans(edits: NDArray[Any], tokens: list[int]) -> NDArray[Any]:
    """A ban takes the place of a token's other edits, since the repetition penalty would make its score finite."""
    ids = np.array(sorted(set(tokens)), np.int32)
    bans = np.zeros(len(ids), EDIT)
    bans["token"], bans["bias"] = ids, -np.inf
    return np.concatenate([edits[~np.isin(edits["token"], ids)], bans]) if len(edits) else bans
