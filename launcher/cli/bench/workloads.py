"""What to ask, and how fast."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# With its leading space, each is one token in the usual vocabularies. Unlike token ids, text suits every server.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this have from or had not but what all were when we there "
    "can an your which their said if do will each about how up out them then she many some so these would other into "
    "has more her two like him see time could no make than first been its who now people my made over did down only "
    "way find use may water long little very after called just where most know get through back much before go good "
    "new write our used me man too any day same right look think also around another came come work three word must"
).split()


@dataclass(frozen=True)
class Workload:
    """With a `rate`, requests arrive at random, that many a second, and `concurrency` only caps the open ones."""

    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # before each prompt's own
    rate: float | None = None

    def bodies(self, rng: random.Random, chat: bool) -> Iterator[dict[str, Any]]:
        prefix = rng.choices(_WORDS, k=self.shared_tokens)
        for _ in range(self.requests):
            text = " ".join(prefix + rng.choices(_WORDS, k=self.prompt_tokens))
            prompt = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": f" {text}"}
            yield {"max_tokens": self.output_tokens, **prompt}


WORKLOADS = {
    "single": Workload(concurrency=1, requests=4, prompt_tokens=32, output_tokens=128),
    "batch": Workload(concurrency=32, requests=64, prompt_tokens=128, output_tokens=128),
    "prefill": Workload(concurrency=4, requests=12, prompt_tokens=2048, output_tokens=1),
    "shared": Workload(concurrency=8, requests=32, prompt_tokens=64, output_tokens=32, shared_tokens=1536),
}
