"""Gives each sequence that has a grammar its matcher, built from the journal in a thread, so that no step waits.

A build has no deadline of its own. The front end has already compiled the grammar within one, and llguidance limits the
work for each token.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from pathlib import Path

from ipc.errors import Refused
from ipc.leases import Place
from worker.matcher import Compiler, GrammarError, Matcher
from worker.models.tokenizer_files import read_tokenizer
from worker.sequence import Sequence

_KEPT_GRAMMARS = 16


class Grammars:
    def __init__(self, model_folder: Path, vocab_size: int) -> None:
        self._model_folder, self._vocab_size = model_folder, vocab_size
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._compile = lru_cache(_KEPT_GRAMMARS)(lambda grammar: self._compiler.compile(grammar))
        self.building: dict[int, Future[Matcher]] = {}  # by lease

    def begin(self, place: Place) -> None:
        self.building[place.lease] = self._thread.submit(self._build, place)

    def deliver(self, sequences: dict[int, Sequence]) -> list[tuple[Sequence, str]]:
        """Hand out the matchers that are ready. Returns the sequences that can have none, and why."""
        failed = []
        for lease, future in list(self.building.items()):
            if lease not in sequences:
                self.building.pop(lease).cancel()
            elif future.done():
                try:
                    sequences[lease].matcher = self.building.pop(lease).result()
                except (GrammarError, Refused) as error:
                    failed.append((sequences[lease], f"its grammar cannot be used: {error}"))
        return failed

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(read_tokenizer(self._model_folder, self._vocab_size), self._vocab_size)

    def _build(self, place: Place) -> Matcher:
        matcher: Matcher = self._compile(place.sampling.grammar).copy()
        for token in place.tokens[place.prompt_len :]:
            matcher.consume(token)
        return matcher
