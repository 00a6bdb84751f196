"""`CardRunner` on a card that cannot capture graphs."""

from ipc.errors import CaptureFailed
from tests.pools.card_runner import CardRunner


class Uncapturable(CardRunner):
    def attach(self, pool):
        if self.context.use_cudagraph:
            raise CaptureFailed("the stream is not capturing")
        super().attach(pool)
