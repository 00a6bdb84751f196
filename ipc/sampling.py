"""How a request's tokens are chosen, and what is known of each."""

from dataclasses import field

from ipc.codec import message


@message
class Sampling:
    seed: int = 0  # in [0, 2**64). Randomness is a function of (seed, choice, position).
    choice: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    bias_tokens: list[int] = field(default_factory=list)
    bias_values: list[float] = field(default_factory=list)
    logprobs: int | None = None  # how many alternatives to report; None reports no log-probability at all
    score_prompt: bool = False  # Report the prompt's log-probabilities too.
    grammar: str = ""  # in llguidance's serialized form; the answer's tokens must follow it
    min_p: float = 0.0  # A token must be at least this share as likely as the likeliest, after the temperature.
    min_tokens: int = 0  # No end token is drawn until the answer has so many tokens, unless its grammar has no more.
    bad_words: list[list[int]] = field(default_factory=list)  # runs of tokens, none empty, that no answer may complete

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@message
class Token:
    """A sampled token. Log-probabilities are the model's own, before bias, penalties and temperature."""

    id: int
    logprob: float | None = None
    top_ids: list[int] = field(default_factory=list)
    top_logprobs: list[float] = field(default_factory=list)
