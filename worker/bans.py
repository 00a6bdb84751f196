"""The tokens that `min_tokens` and `bad_words` rule out. They follow from the journal alone, so there is no state."""

from ipc.leases import Place


class Bans:
    def __init__(self, place: Place) -> None:
        self._prompt_len, self._end_tokens = place.prompt_len, place.end_tokens
        self._first_end = place.prompt_len + place.sampling.min_tokens
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of the bad words, by the tokens before them
        for *start, last in place.sampling.bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._last_tokens}
        self.looks_back = max(self._lengths, default=0)  # how many of the answer's last tokens matter

    def early_ends(self, position: int) -> list[int]:
        return self._end_tokens if position < self._first_end else []

    def word_ends(self, tokens: list[int], drafts: list[int]) -> list[int]:
        """The tokens that would complete a bad word after these. A word does not start in the prompt."""
        recent = (*tokens[max(self._prompt_len, len(tokens) - self.looks_back) :], *drafts)
        starts = (recent[len(recent) - length :] for length in self._lengths if length <= len(recent))
        return [token for start in starts for token in self._last_tokens.get(start, ())]


def bans_of(place: Place) -> Bans | None:
    is_short = len(place.tokens) < place.prompt_len + place.sampling.min_tokens
    return Bans(place) if place.sampling.bad_words or is_short else None
