import inspect
import textwrap

import pytest

from cache_manager.ledger import Ledger
from launcher.control.routing.router import Router
from launcher.control.supervision.supervisor import Supervisor
from tests.simulation.world import simulate

SEEDS = [*range(40), 2232]  # In the last, a cache manager dies while a poisoned worker is being reaped.
REPEAT_AFTER_A_CRASH = "journal.tokens.append(token.id); journal.strikes and journal.deliver(Output(token, None, 0))"


def test_drafts_change_no_answer_and_leave_no_wrong_kv():
    seen = simulate(range(100, 115), drafts=True)
    assert all(seen[name] for name in ("kept draft", "rejected draft", "crash", "copy from prefill to decode"))


def test_every_request_finishes_whatever_fails():
    seen = simulate(SEEDS)
    faults = ["crash", "hang", "abort", "poison", "nan", "restart", "scale", "failed copy", "stuck copy", "store hit"]
    faults += ["host", "leave", "lent prefix", "broken runner", "hung allocation", "failed allocation", "full card"]
    faults += ["jam", "given up"]
    routes = [("mixed", "host"), ("host", "mixed"), ("mixed", "mixed"), ("prefill", "decode"), ("decode", "prefill")]
    assert [name for name in faults + [f"copy from {a} to {b}" for a, b in routes] if not seen[name]] == []


@pytest.mark.parametrize(
    ("owner", "method", "right", "wrong", "caught_as"),
    [
        (Router, "_advance", "if any(lease.has_writer for lease in journal.leases):", "if False:", "writer"),
        (Ledger, "_end", "reversed(lease.blocks)", "reversed(lease.blocks[1:])", "leaked"),
        (Router, "_record", "journal.tokens.append(token.id)", REPEAT_AFTER_A_CRASH, "twice|after the last"),
        (Ledger, "_place", "self._hold(move, place)", "pass", "two writers|wrong KV"),
        (Router, "_feed_home", "donor.count - donor.count % self.config.block_size", "donor.count + 1", "wrong KV"),
        (Supervisor, "_has_devices", "busy.isdisjoint(replica.wanted.places)", "not replica.alive", "still open"),
    ],
    ids=[
        "lease ended under its worker",
        "leak",
        "token repeated",
        "block reused under a copy",
        "early hand-off",
        "busy card",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, method, right, wrong, caught_as):
    function = getattr(owner, method)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    namespace = dict(function.__globals__)
    exec(source.replace(right, wrong), namespace)
    monkeypatch.setattr(owner, method, namespace[method])
    with pytest.raises(AssertionError, match=rf"seed \d+: .*({caught_as})"):
        simulate(SEEDS)
