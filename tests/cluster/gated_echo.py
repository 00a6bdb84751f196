"""A model that says what it is told, and that a test can make fail."""

from examples.echo_runner import EchoRunner
from tests.cluster.runners import Gated


class GatedEchoRunner(Gated, EchoRunner):
    pass
