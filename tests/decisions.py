"""A controller whose hosts start nothing, for tests of what it plans."""

from types import SimpleNamespace

from launcher.control.controller import Controller
from launcher.protocol.control import Census, FreeMemory, Govern, HostJoined, HostLeaving, HostLost, Tick
from launcher.protocol.mail import Address
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER


class Decisions:
    def __init__(self, config, hosts):
        """`hosts` has each one's `HostSpec`, by node."""
        offers = [HostJoined(node, node, host.inventory, host.role) for node, host in hosts.items()]
        task = Govern(1, 0.0, {}, False, None, 5, b"", offers)
        self.controller = Controller(task, config, SimpleNamespace(suspect=0))
        self.state, self.reports = self.controller.state, []
        for node in hosts:
            self._survey(node)

    def tell(self, message, sender=("", FIRST_LAUNCHER)):
        self.reports += [effect.message for effect in self.controller.handle([(Address(*sender), message)])]

    def join(self, node, host, workers):
        self.tell(HostJoined(node, node, host.inventory, host.role, workers))
        self._survey(node)

    def leave(self, node):
        self.tell(HostLeaving(node))

    def lose(self, node):
        self.tell(HostLost(node, "gone"))

    def tick(self, now):
        self.tell(Tick(now))

    def _survey(self, node):
        self.tell(Census(1, [], [], FreeMemory(1 << 40)), (node, LAUNCHER))
