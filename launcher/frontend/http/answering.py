"""A request from its submission to its end. Until its first token, an update makes it begin again on the new model."""

from collections.abc import Awaitable, Callable
from typing import Any

from launcher.frontend.dialects.exchange import Formatter
from launcher.frontend.errors import ApiError, drop_frames
from launcher.frontend.generation import Generation
from launcher.frontend.memory import Claim

Begin = Callable[[bool], Awaitable[tuple[Generation, Formatter]]]  # It takes whether the request was accepted before.


class Answering:
    def __init__(self, generation: Generation, formatter: Formatter, begin: Begin, state: dict[str, Any]) -> None:
        """`state` is the request's ASGI state. It keeps the body until the first token, for a new beginning."""
        self.generation, self.formatter = generation, formatter
        self._begin, self._state = begin, state
        self._body = Claim()
        self._body.take_over(len(state["body"]))

    async def next_change(self) -> None:
        """Wait until the generation has news, and begin again if an update has superseded it.

        This wait has no deadline of its own. A job fails after --startup-timeout with no replica or no controller, and
        under --max-waiting-time if that is set. Otherwise it waits for its turn as long as its client does.
        """
        generation = self.generation
        if not generation.is_superseded:
            generation.changed.clear()
            await generation.changed.wait()
        if generation.is_superseded and not generation.ended:
            await self._begin_again()
        elif self._body.size and generation.has_begun:
            self._let_go_of_body()

    def close(self, error: ApiError) -> None:
        """An answer that has not ended fails with `error`."""
        self.generation.close(error)
        self._let_go_of_body()

    async def _begin_again(self) -> None:
        last = self.generation
        try:
            self.generation, self.formatter = await self._begin(last.is_accepted)
        except ApiError as error:
            drop_frames(error)
            last.fail(error)
        else:
            last.discard()

    def _let_go_of_body(self) -> None:
        self._state.pop("body", None)
        self._body.close()
