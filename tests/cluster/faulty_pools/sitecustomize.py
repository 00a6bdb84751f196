"""Lets a test hang a cache manager's allocation or copy, as a driver can. `Server.set` steers it."""

import threading

from cache_manager import ledger
from cache_manager.pools import cpu
from tests.cluster.runners import control


def hanging_once(function, name):
    def call(*arguments):
        try:
            control(name).unlink()
        except FileNotFoundError:
            return function(*arguments)
        threading.Event().wait()

    return call


cpu.create = hanging_once(cpu.create, "hang_allocation")
cpu.copy = hanging_once(cpu.copy, "hang_copy")
ledger.TRANSFER_DEADLINE_S = 1.0
