"""A controller whose hosts start nothing, for tests of what it plans."""

from types import SimpleNamespace

from ipc.messages import WorkerSettings
from launcher.control.controller import Controller
from launcher.protocol.control import Census, FreeMemory, Govern, HostJoined, HostLeaving, HostLost, Tick
from launcher.protocol.mail import Address
from launcher.protocol.models import ModelSpec
from launcher.protocol.names import FIRST_LAUNCHER, LAUNCHER


def model_of(config, number=0, serial=1, **settings):
    """The spec of a model that has five tokens. `settings` are those that differ from the cluster's."""
    worker = WorkerSettings("", {}, {}, config.block_size, config.max_model_len, config.max_num_seqs, 1)
    return ModelSpec(
        number, serial, {}, {"model": config.model} | settings, config.may_shorten, worker, 5, b"%d" % number
    )


class Decisions:
    def __init__(self, config, hosts):
        """`hosts` has each one's `HostSpec`, by node."""
        offers = [HostJoined(node, node, host.inventory, host.role) for node, host in hosts.items()]
        task = Govern(1, 0.0, {}, model_of(config), offers)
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
